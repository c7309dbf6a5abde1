"""The load cache: in every cache state, logits equal those of an uncached load."""

import ctypes
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import edgeinfer
from edgeinfer import _core
from edgeinfer.backends.base import run_once
from edgeinfer.checkpoint.packed import MANIFEST, TENSORS
from edgeinfer.common.filesystem import get_cache_directory
from edgeinfer.weights import Weights, cache, quantizer
from support import tiny

IDS = tiny.make_prompt_ids(9)
# A child script that loads models and saves their logits. Its action runs before the cache entry is finished.
CHILD_SCRIPT = """
import os, signal, sys, numpy, edgeinfer
from edgeinfer.checkpoint.packed import PackedWriter
finish = PackedWriter.finish
PackedWriter.finish = lambda writer, durable: [{}, finish(writer, durable=durable)]
numpy.save(sys.argv[1], numpy.hstack([edgeinfer.load(source).forward({}).logits for source in sys.argv[2:]]))
"""


def compute_logits(source, **settings):
    with edgeinfer.load(source, **settings) as model:
        return model.forward(IDS).logits


def compute_uncached_logits(source, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEINFER_CACHE", os.devnull)
        return compute_logits(source, **settings)


def start_child(sources, out, action="None", **settings):
    return subprocess.Popen([sys.executable, "-c", CHILD_SCRIPT.format(action, IDS), out, *sources], **settings)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEINFER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "weights"


@pytest.fixture
def misses(monkeypatch):
    """Records the directory of each checkpoint that is quantized."""
    directories, quantize = [], Weights.quantize

    def record_miss(weights, checkpoint, *rest):
        directories.append(checkpoint.directory)
        quantize(weights, checkpoint, *rest)

    monkeypatch.setattr(Weights, "quantize", record_miss)
    return directories


@pytest.fixture(scope="module")
def expected_logits(tiny_llama):
    return compute_uncached_logits(tiny_llama)


def test_each_precision_and_kernel_set_is_quantized_once(tiny_llama, misses, monkeypatch):
    settings = [(weights, kernels.name) for weights in ("int8", "int4") for kernels in _core.kernel_sets()]
    first = {}
    for weights, isa in settings * 2:
        monkeypatch.setenv("EDGEINFER_ISA", isa)
        actual = compute_logits(tiny_llama, weights=weights)
        np.testing.assert_array_equal(actual, first.setdefault((weights, isa), actual))
    assert len(misses) == len(cache.list_entries()) == len(settings)


def test_float_and_packed_models_are_not_cached(tiny_llama, tmp_path, cache_directory):
    compute_logits(tiny_llama, weights="float")
    compute_logits(edgeinfer.pack(tiny_llama, tmp_path / "packed"))
    assert not cache_directory.parent.exists()


@pytest.mark.parametrize("change", ["weights", "config", "tokenizer"])
def test_a_changed_checkpoint_is_never_served_stale(change, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "model", tiny.QWEN2)
    before, status = compute_logits(source), (source / "model.safetensors").stat()
    if change == "weights":  # in place, keeping the size and modification time
        other = tiny.write_checkpoint(
            tmp_path / "other", tiny.QWEN2, {k: 2 * v for k, v in tiny.make_tensors(tiny.QWEN2).items()}
        )
        (source / "model.safetensors").write_bytes((other / "model.safetensors").read_bytes())
        os.utime(source / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "config":
        (source / "config.json").write_text((source / "config.json").read_text().replace("1e-05", "1e-01"))
    else:  # this changes the calibration tokens
        (source / "tokenizer.json").unlink()
    after = compute_logits(source)
    np.testing.assert_array_equal(after, compute_uncached_logits(source))
    assert not np.array_equal(after, before)


def test_another_build_has_its_own_entries(tiny_llama, tmp_path, misses, monkeypatch):
    (package := tmp_path / "package").mkdir()
    for code in (b"old", b"new", b"old"):
        (package / "_core.so").write_bytes(code)
        os.utime(package / "_core.so", (1, 1))
        monkeypatch.setattr(cache, "_BUILD", cache._compute_build_digest(package))
        compute_logits(tiny_llama)
    assert len(misses) == 2


@pytest.mark.parametrize("name", [MANIFEST, TENSORS])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "flipped", "zeroed"])
def test_a_damaged_entry_is_replaced(name, damage, tiny_llama, expected_logits, misses):
    compute_logits(tiny_llama)
    (entry,) = cache.list_entries()
    data = (entry / name).read_bytes()
    half = data[: len(data) // 2]
    forms = {"empty": b"", "cut": half, "zeroed": half.ljust(len(data), b"\0")}
    forms["flipped"] = data[:-1] + bytes([data[-1] ^ 1])
    (entry / name).unlink()
    if damage in forms:
        (entry / name).write_bytes(forms[damage])
    for _ in range(2):
        np.testing.assert_array_equal(compute_logits(tiny_llama), expected_logits)
    assert len(misses) == 2 and (entry / name).read_bytes() == data


def test_least_recently_used_entry_is_evicted(tmp_path, misses, monkeypatch):
    a, b, c = (tiny.write_checkpoint(tmp_path / name, tiny.QWEN2) for name in "abc")
    compute_logits(a)
    monkeypatch.setattr(cache, "MAX_BYTES", int(2.5 * sum(cache.list_entries().values())))
    for source in (b, a, c, a, b):
        compute_logits(source)
        assert sum(cache.list_entries().values()) <= cache.MAX_BYTES
    assert misses == [a, b, c, b]


def test_entry_over_the_disk_limit_is_skipped_and_evicts_nothing(tiny_llama, tiny_qwen2, expected_logits, monkeypatch):
    compute_logits(tiny_qwen2, weights="int4")
    entries = cache.list_entries()
    usage = shutil.disk_usage(get_cache_directory())._replace(free=sum(entries.values()))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    np.testing.assert_array_equal(compute_logits(tiny_llama), expected_logits)
    assert list((get_cache_directory() / "weights").iterdir()) == list(entries)


@pytest.mark.parametrize("room", [0, 50_000])
def test_full_disk_discards_the_entry_and_the_load_succeeds(room, tiny_llama, expected_logits, cache_directory):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        actual = compute_logits(tiny_llama)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_array_equal(actual, expected_logits)
    assert not list(cache_directory.glob("*"))


def test_a_read_only_cache_is_read_and_not_written(tiny_llama, tiny_qwen2, expected_logits, cache_directory, tmp_path):
    def obey_permissions():
        ctypes.CDLL(None).prctl(24, 1)  # PR_CAPBSET_DROP, CAP_DAC_OVERRIDE: permissions then apply to root

    other = compute_logits(tiny_qwen2)
    (entry,) = cache_directory.iterdir()
    for directory in (entry, cache_directory):
        directory.chmod(0o555)
    try:
        reader = start_child([tiny_llama, tiny_qwen2], tmp_path / "out.npy", "sys.exit(9)", preexec_fn=obey_permissions)
        assert reader.wait() == 0
        np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), np.hstack([expected_logits, other]))
        assert list(cache_directory.iterdir()) == [entry]
    finally:
        for directory in (entry, cache_directory):
            directory.chmod(0o755)


@pytest.mark.parametrize("name", ["file", "file/below", "x" * 300, "~nobody-at-all/cache"], ids=lambda name: name[:10])
def test_a_cache_that_cannot_exist_is_skipped(name, tiny_llama, expected_logits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EDGEINFER_CACHE", name)
    (tmp_path / "file").write_text("mine")
    np.testing.assert_array_equal(compute_logits(tiny_llama), expected_logits)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_users_own_files_are_never_evicted(tiny_llama, tiny_qwen2, cache_directory, monkeypatch):
    mine = [
        cache_directory.parent / "notes",
        cache_directory / "model.bin",
        cache_directory / ("a" * 64),
        cache_directory / ("b" * 64) / "blob",
    ]
    mine += [cache_directory / "packed" / name for name in (MANIFEST, TENSORS)]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"mine")
    (cache_directory / ("c" * 64)).symlink_to("packed")
    compute_logits(tiny_llama)
    ((first, size),) = cache.list_entries().items()
    monkeypatch.setattr(cache, "MAX_BYTES", size)
    compute_logits(tiny_qwen2)
    assert not first.exists() and [path.read_bytes() for path in mine] == [b"mine"] * len(mine)


def test_two_processes_fill_one_entry(tiny_llama, expected_logits, cache_directory, tmp_path, misses):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with start_child([tiny_llama], tmp_path / "out.npy", "print(flush=True), sys.stdin.read()", **pipes) as slow:
        slow.stdout.readline()
        np.testing.assert_array_equal(compute_logits(tiny_llama), expected_logits)
        assert len(list(cache_directory.iterdir())) == 2  # the running writer's directory was not removed as stale
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected_logits)
    np.testing.assert_array_equal(compute_logits(tiny_llama), expected_logits)
    assert len(misses) == len(list(cache_directory.iterdir())) == 1


def test_killed_writer_is_cleaned_up_by_the_next(tiny_llama, expected_logits, cache_directory, tmp_path):
    assert (
        start_child([tiny_llama], tmp_path / "out.npy", "os.kill(os.getpid(), signal.SIGKILL)").wait()
        == -signal.SIGKILL
    )
    assert list(cache_directory.iterdir()) and not cache.list_entries()
    np.testing.assert_array_equal(compute_logits(tiny_llama), expected_logits)
    assert list(cache_directory.iterdir()) == list(cache.list_entries())


def test_ctrl_c_stops_the_load_and_leaves_nothing(tiny_llama, expected_logits, cache_directory, monkeypatch):
    def interrupted(cpu, part, *rest):
        return signal.raise_signal(signal.SIGINT) if part.weights else run_once(cpu, part, *rest)

    with (
        monkeypatch.context() as patch,
        pytest.raises(KeyboardInterrupt),
    ):  # raised after the first matrices are queued for writing
        patch.setattr(quantizer, "run_once", interrupted)
        compute_logits(tiny_llama)
    assert not list(cache_directory.glob("*"))
    np.testing.assert_array_equal(compute_logits(tiny_llama), expected_logits)


def test_entry_evicted_during_a_read_still_loads(tiny_llama, expected_logits, cache_directory, misses, monkeypatch):
    compute_logits(tiny_llama)
    open_entry = cache.Entry.open
    monkeypatch.setattr(cache.Entry, "open", lambda entry: (open_entry(entry), shutil.rmtree(cache_directory))[0])
    np.testing.assert_array_equal(compute_logits(tiny_llama), expected_logits)
    assert len(misses) == 1
