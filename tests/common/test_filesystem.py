"""Path validation in every API that takes a user-supplied path."""

import os
import shutil

import numpy as np
import pytest

import edgeinfer
from support import tiny_vision

EMBEDDINGS = edgeinfer.Embeddings(np.ones((1, 2)))
OPERATIONS = {
    "load": lambda path, model: edgeinfer.load(path),
    "run": lambda path, model: edgeinfer.run("Hi", path),
    "adapter": lambda path, model: edgeinfer.load(model.checkpoint.directory, adapter=path),
    "run with an adapter": lambda path, model: edgeinfer.run("Hi", model.checkpoint.directory, adapter=path),
    "draft": lambda path, model: edgeinfer.load(model.checkpoint.directory, draft=path),
    "pack from": lambda path, model: edgeinfer.pack(path, "out"),
    "pack to": lambda path, model: edgeinfer.pack(model.checkpoint.directory, path),
    "verify": lambda path, model: edgeinfer.verify(path),
    "bench": lambda path, model: edgeinfer.bench(path),
    "read embeddings": lambda path, model: edgeinfer.Embeddings.load(path),
    "write embeddings": lambda path, model: EMBEDDINGS.save(path),
    "read a session": lambda path, model: model.session(path),
    "write a session": lambda path, model: model.session().save(path),
    "image": lambda path, model: model.embed(tiny_vision.make_messages(path)),
}


@pytest.fixture(scope="module")
def model(tiny_llama):
    with edgeinfer.load(tiny_llama, weights="float", threads=1) as loaded:
        yield loaded


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("path", ["a\ud800", "~\udfff/a", "a/\0", "new/" + "x" * 5000], ids=range(4))
def test_invalid_path_raises_and_creates_no_files(operation, path, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("edgeinfer.checkpoint.hub.is_hub_id", lambda source: False)
    with pytest.raises(edgeinfer.Error) as raised:
        OPERATIONS[operation](path, model)
    assert str(raised.value).encode() and not list(tmp_path.iterdir())


def test_non_utf8_path_is_accepted(tiny_llama, tmp_path):
    directory = shutil.copytree(tiny_llama, tmp_path / os.fsdecode(b"caf\xe9"))
    with edgeinfer.load(edgeinfer.pack(directory, directory / "packed"), threads=1) as model:
        model.embed("Hi").save(directory / "rows.safetensors")
        assert edgeinfer.Embeddings.load(directory / "rows.safetensors").ids.tolist() == model.tokenize("Hi")
