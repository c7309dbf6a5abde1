"""`parse_pytorch_tensor`, which reads one `torch.save` tensor from the bytes of a request."""

import zipfile

import ml_dtypes
import numpy as np
import pytest

import edgeinfer
from edgeinfer.checkpoint.pytorch import parse_pytorch_tensor
from support import torch_archives

MATRIX = np.arange(24, dtype=np.float32).reshape(4, 6).copy()


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("expected", [MATRIX, MATRIX.T, MATRIX[1:, ::2], MATRIX.astype(ml_dtypes.bfloat16)])
def test_tensor_and_its_views_round_trip(expected, legacy):
    actual = parse_pytorch_tensor(torch_archives.make_archive(expected, legacy=legacy), "input")
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch_archives.make_archive({"weight": MATRIX}), "single tensor"),
        (torch_archives.make_archive(torch_archives.Call("builtins.print", "x")), "builtins.print"),
        (
            torch_archives.make_archive(torch_archives.make_tensor_call(MATRIX, shape=(2**40, 6), strides=(0, 1))),
            "unsupported",
        ),
        (torch_archives.make_archive(torch_archives.make_tensor_call(MATRIX, offset=1)), "storage"),
        (torch_archives.make_archive(MATRIX, compression=zipfile.ZIP_DEFLATED), "compressed"),
        (torch_archives.make_archive([{} for _ in range(10**4)]), "pickle"),
        (torch_archives.make_zip_archive({str(index): b"" for index in range(100)}), "zip members"),
        (torch_archives.make_archive(MATRIX, legacy=True)[:-4], "ends"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_or_oversized_archive_is_rejected(data, message):
    with pytest.raises(edgeinfer.Error, match=message):
        parse_pytorch_tensor(data, "input")
