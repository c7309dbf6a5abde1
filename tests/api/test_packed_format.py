"""Packed models of every released format, and an independent reader written from docs/formats.md."""

import json
import zlib

import ml_dtypes  # noqa: F401 (registers the bfloat16 dtype that safetensors needs)
import numpy as np
import pytest
from safetensors.numpy import load_file

import edgeinfer
from data.packed.make import exact_logits
from edgeinfer.backends.base import run_once
from edgeinfer.ir.program import Input, Linear, Program
from support import DATA_DIRECTORY, tiny
from support.metrics import compute_relative_error

GROUP_SCALES = np.array([6, 7, 8, 9, 10, 11, 13, 15, -6, -7, -8, -9, -10, -11, -13, -15])
HADAMARD = np.array([[(-1) ** (a & b).bit_count() for b in range(64)] for a in range(64)])


@pytest.fixture(params=["v1-int8", "v1-int4"])
def directory(request):
    return DATA_DIRECTORY / "packed" / request.param


def rotate(rows):
    return (rows.reshape(-1, 64) @ HADAMARD / 8).reshape(rows.shape)


def read_matrix(tensors, name):
    """The integer weights, scales, smoothing scales and center."""
    codes, scales, smoothing_scales = (tensors[f"{name}:{part}"] for part in ("codes", "scales", "equaliser"))
    if codes.dtype == np.uint8:
        quads, groups = codes.reshape(len(codes), -1, 4).astype(int), tensors[f"{name}:groups"]
        nibbles = np.concatenate([quads & 15, quads >> 4], axis=2).reshape(len(codes), -1)
        indices = np.stack([groups & 15, groups >> 4], axis=2).reshape(len(codes), -1)
        codes = np.where(nibbles < 8, nibbles, nibbles - 16) * GROUP_SCALES[indices].repeat(32, axis=1)
    return codes.astype(int), scales, smoothing_scales, tensors.get(f"{name}:centre", np.zeros_like(smoothing_scales))


@pytest.mark.parametrize("name", ["v1-int8", "v1-int4", "v2-int4"])
def test_a_stored_model_gives_its_stored_logits(name, selected_isa):
    directory = DATA_DIRECTORY / "packed" / name
    stored = np.load(directory.with_suffix(".npz"))
    with edgeinfer.load(directory) as model:
        assert model.tokenize("Hi") == stored["ids"].tolist()
        assert compute_relative_error(exact_logits(model, "Hi")[-8:], stored["logits"]) < 1e-5
        assert edgeinfer.verify("Hi", model).faults == []  # the executor gives the same, up to its own rounding


def test_the_checksums_are_as_documented(directory):
    text, data = ((directory / name).read_bytes() for name in ("edgeinfer.json", "packed.safetensors"))
    manifest, tensors = json.loads(text), load_file(directory / "packed.safetensors")
    ending = f',\n "checksum": {manifest["checksum"]}\n}}\n'.encode()
    others = {path.name for path in directory.iterdir()} - {"edgeinfer.json", "packed.safetensors"}
    assert manifest == {
        "format_version": 1,
        "weights": directory.name[-4:],
        "files": {name: zlib.crc32((directory / name).read_bytes()) for name in others},
        "header": zlib.crc32(data[: 8 + int.from_bytes(data[:8], "little")]),
        "tensors": {name: zlib.crc32(values.tobytes()) for name, values in tensors.items()},
        "checksum": zlib.crc32(text.removesuffix(ending)),
    }


def test_the_matrices_and_their_matmuls_are_as_documented(directory, selected_isa):
    tensors = load_file(directory / "packed.safetensors")
    with edgeinfer.load(directory) as model:
        cpu, matrices = model.engine.runtime.cpu, model.engine.runner.weights.get_host_matrices(model.checkpoint)
        for weight, matrix in matrices.items():
            q, s, e, c = read_matrix(tensors, weight.name)
            decoded = e * rotate(s[:, None] * q)[:, : weight.k] + c
            assert compute_relative_error(cpu.kernels.dequantize(matrix, range(weight.n)), decoded) < 1e-6
            source = tiny.make_random_array(weight.name.removesuffix(".weight"), weight.n, weight.k)
            assert np.corrcoef(decoded.ravel(), source.ravel())[0, 1] > 0.99

            x = tiny.make_random_array("input", 3, weight.k)
            z = rotate(np.pad(x * e, [(0, 0), (0, q.shape[1] - weight.k)]))
            t = np.abs(z).max(axis=1, keepdims=True) / 127
            a, t2 = np.rint(z / t), t[0] / 127
            y = s * t * (a @ q.T) + (x @ c)[:, None]
            y[0] += s * t2 * (np.rint((z[0] - t[0] * a[0]) / t2) @ q.T)
            matmul = Linear("product", weight.n, Input("x", weight.k), weight)
            actual = run_once(cpu, Program.from_values([matmul.x], [matmul], [matmul]), matrices, {"x": x}, "int16")[
                "product"
            ]
            assert compute_relative_error(actual, y) < 1e-5
