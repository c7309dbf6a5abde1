"""A model that is closed, replaced on disk or verified in the middle of its work."""

import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import edgeinfer
from edgeinfer.models import registry
from support import tiny_vision, workloads
from support.runs import assert_cache_released


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tiny_vision.write_checkpoint(tmp_path_factory.mktemp("smolvlm"), "smolvlm")


def verify(model, seed):
    return edgeinfer.verify(model=model).ok


@pytest.mark.parametrize("rounds", [0, 1, 3])
def test_closing_ends_every_kind_of_work_on_other_threads(directory, rounds):
    model, kinds = edgeinfer.load(directory), [*workloads.KINDS, verify]
    begun = threading.Semaphore(0)

    def work(kind):
        with pytest.raises(edgeinfer.Error, match="closed"):
            for seed in itertools.count():
                if seed == (0 if kind is verify else rounds):
                    begun.release()
                kind(model, seed)

    with ThreadPoolExecutor(len(kinds)) as threads:
        outcomes = threads.map(work, kinds)
        started = [begun.acquire(timeout=60) for _ in kinds]
        model.close()
        list(outcomes)
    assert all(started)


def test_a_dropped_stream_frees_its_cache(directory):
    model = edgeinfer.load(directory)
    workloads.dropped_stream(model, 0)
    next(model.session().stream(workloads.make_ids(1), **workloads.GREEDY))
    assert_cache_released(model)


def test_verify_interleaves_with_a_thread_that_generates(directory):
    model, expected = edgeinfer.load(directory), workloads.batch(edgeinfer.load(directory), 0)
    with ThreadPoolExecutor(1) as other:
        verified = other.submit(verify, model, 0)
        while not verified.done():
            assert workloads.batch(model, 0) == expected
    assert verified.result()


@pytest.mark.parametrize("weights", ["float", "int8", "int4"])
@pytest.mark.parametrize("successor", [None, "qwen2-vl"])
def test_a_loaded_model_outlives_its_directory(directory, tmp_path, successor, weights):
    reference_model = edgeinfer.load(directory, weights=weights)
    model = edgeinfer.load(shutil.copytree(directory, tmp_path / "model"), weights=weights)
    shutil.rmtree(tmp_path / "model")
    if successor:
        tiny_vision.write_checkpoint(tmp_path / "model", successor)
    assert [kind(model, 0) for kind in workloads.KINDS] == [kind(reference_model, 0) for kind in workloads.KINDS]


def test_weights_rewritten_before_the_first_image_are_rejected(directory, tmp_path):
    model = edgeinfer.load(shutil.copytree(directory, tmp_path / "model"), weights="int4")
    os.truncate(tmp_path / "model" / "model.safetensors", 1000)
    with pytest.raises(edgeinfer.CheckpointError, match="has changed since it was opened"):
        workloads.image(model, 0)


def test_text_works_though_the_image_settings_do_not(directory, tmp_path):
    shutil.copytree(directory, tmp_path / "model").joinpath("preprocessor_config.json").write_text('{"size": 1}')
    model = edgeinfer.load(tmp_path / "model")
    assert workloads.text(model, 0) == workloads.text(edgeinfer.load(directory), 0)
    with pytest.raises(edgeinfer.CheckpointError, match="size"):
        workloads.image(model, 0)


def test_threads_that_race_to_a_first_image_get_one_encoder(directory, monkeypatch):
    together = threading.Barrier(2, timeout=20)
    build_encoder, vision = registry.build_encoder, edgeinfer.load(directory).engine.encoder_runner

    def build_after_barrier(*arguments):
        together.wait()
        return build_encoder(*arguments)

    monkeypatch.setattr(registry, "build_encoder", build_after_barrier)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: vision.encoder, range(2))
    assert first is second is vision.encoder
