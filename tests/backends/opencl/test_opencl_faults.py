"""OpenCL fault handling: a missing, limited or faulty driver or device, a corrupt kernel cache, a missing barrier."""

import ctypes
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edgeinfer
from edgeinfer._core import Format
from edgeinfer.backends.base import select_kv_cache_dtype
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.backends.opencl import device as opencl
from edgeinfer.backends.opencl import kernels as opencl_kernels
from edgeinfer.common.errors import DeviceError, OutOfMemoryError
from edgeinfer.ir.program import Activate, Input, Linear, Program, Weight
from support import tiny
from support.executors import (
    build_batch,
    reserve_cache,
    run_program,
)
from support.opencl_programs import (
    build_all_ops_program,
    make_inputs,
    make_matrix,
    open_untested_device,
    upload_matrices,
)

HERE = Path(__file__).parent
OCLGRIND = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
# The device queries that the shim can override.
TYPE, COMPUTE_UNITS, MAX_GROUP, MAX_BUFFER, MEMORY, LOCAL_MEMORY, EXTENSIONS, SHARED = (
    f"SHIM_{code}" for code in ("1000", "1002", "1004", "1010", "101f", "1023", "1030", "1035")
)
GPU = {TYPE: 4, MAX_GROUP: 64, EXTENSIONS: "none"}
IDS = tiny.make_prompt_ids(9)


def reset_device_caches():
    opencl._find_devices.cache_clear()
    opencl._open_tested_device.cache_clear()
    gc.collect()


@pytest.fixture(scope="module")
def shim_path(tmp_path_factory):
    try:
        opencl._find_devices(opencl._get_library_path())
    except DeviceError as error:
        pytest.skip(str(error))
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler for the shim")
    path = tmp_path_factory.mktemp("shim") / "shim.so"
    link = ["-Wl,--no-as-needed", "-l:libOpenCL.so.1", "-ldl"]
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "opencl_shim.c", "-o", path, *link], check=True)
    return path


@pytest.fixture
def shim(shim_path, monkeypatch):
    """Interposes the shim on the loader. It fills new buffers with NaN."""
    library = ctypes.CDLL(str(shim_path))

    class Shim:
        def __getitem__(self, name):
            return ctypes.c_int.in_dll(library, name).value

        def __setitem__(self, name, value):
            ctypes.c_int.in_dll(library, name).value = value

        def override_queries(self, values):
            for name, value in values.items():
                monkeypatch.setenv(name, str(value))
            reset_device_caches()

    monkeypatch.setenv("EDGEINFER_OPENCL_LIBRARY", str(shim_path))
    reset_device_caches()
    yield Shim()
    reset_device_caches()


def compute_logits(device, precision="int4", rows=70):
    program, matrices = build_all_ops_program(precision)
    return run_program(
        device, program, upload_matrices(device, matrices), make_inputs(rows), select_kv_cache_dtype(precision)
    )[0]


def run_silu(device, rows=((1, 2, 3, 4),)):
    """Runs a program that compiles only one kernel."""
    x = Input("x", 4)
    op = Activate("", 4, x, "silu")
    return run_program(device, Program.from_values([x], [op], [op]), {}, [np.float32(rows)], "int16")[0]


def test_results_are_independent_of_buffer_contents_group_size_and_local_memory(shim, monkeypatch):
    with monkeypatch.context() as plain:
        plain.delenv("EDGEINFER_OPENCL_LIBRARY")
        expected = compute_logits(open_untested_device())
    shim.override_queries(GPU | {LOCAL_MEMORY: 4096})
    shim["largest_group"] = 0
    np.testing.assert_array_equal(compute_logits(open_untested_device()), expected)
    assert shim["largest_group"] == 64


def test_a_matrix_larger_than_any_buffer_is_split(shim):
    x, gate, up = Input("x", 2000), Weight("gate", 700, 2000, None), Weight("up", 700, 2000, None)
    ops = [Linear("", 700, x, weight, tiny.make_random_array(weight.name, 700)) for weight in (gate, up, gate)]
    ops.insert(2, Activate("", 700, ops[0], "silu", ops[1]))
    program, inputs = Program.from_values([x], ops, ops[2:]), [tiny.make_random_array("x", 2, 2000)]
    matrices = {gate: make_matrix(gate, Format.int4), up: make_matrix(up, Format.int8)}
    values, buffers = [], []
    for limit in (1 << 30, 320_000):
        shim.override_queries({MAX_BUFFER: limit})
        device, before = open_untested_device(), shim["buffers"]
        device_weights = upload_matrices(device, matrices)
        buffers.append(shim["buffers"] - before)
        values.append(run_program(device, program, device_weights, inputs, "int16"))
        del device_weights
    np.testing.assert_array_equal(*values)
    assert buffers == [2, 12]


def test_a_model_too_big_for_the_device_is_rejected(shim, tmp_path):
    directory = tiny.write_checkpoint(tmp_path, tiny.LLAMA | {"intermediate_size": 4096})
    shim.override_queries({MEMORY: 2 << 20, COMPUTE_UNITS: 2})
    with pytest.raises(OutOfMemoryError, match=r"needs at least 2 MiB, and opencl \(.*\) has 2 MiB left; use"):
        edgeinfer.load(directory, device="opencl", threads=1)
    assert shim["buffers"] == 0


def test_a_cache_too_big_for_the_device_is_rejected_and_the_rest_still_works(shim):
    shim.override_queries({MEMORY: 2 << 20})
    device, (program, matrices) = open_untested_device(), build_all_ops_program("int8")
    executor = device.create_executor(program, upload_matrices(device, matrices), 1, "int16")
    with pytest.raises(OutOfMemoryError, match=r"the cache needs \d+ MiB on .* left; use"):
        reserve_cache(executor, program, 1000, 1)
    reserve_cache(executor, program, 1, 1)
    assert executor.run(build_batch(program, make_inputs(1), [0], [0], 1, [[0]], [0])).is_finite


@pytest.mark.parametrize("index", [1, 5, 16])
def test_a_failed_allocation_leaks_nothing(shim, tiny_llama, index):
    context = opencl.open_device("", CpuDevice(1)).context
    shim["buffers_left"] = index
    with pytest.raises(OutOfMemoryError, match="CL_MEM_OBJECT_ALLOCATION_FAILURE"):
        edgeinfer.load(tiny_llama, device="opencl", threads=1)
    gc.collect()
    assert (shim["buffers"], context.used_bytes) == (0, 0)


def test_a_failed_launch_is_an_error_and_the_next_call_works(shim, tiny_llama):
    with edgeinfer.load(tiny_llama, device="opencl", threads=1) as model:
        expected, buffers = model.forward(IDS).logits, shim["buffers"]
        shim["launches_left"] = 7
        with pytest.raises(DeviceError, match=r"could not launch a kernel \(CL_OUT_OF_RESOURCES\)"):
            model.forward(IDS[::-1])
        np.testing.assert_array_equal(model.forward(IDS).logits, expected)
        assert shim["buffers"] == buffers
    del model
    gc.collect()
    assert shim["buffers"] == 0


@pytest.mark.parametrize(
    ("index", "operation"), [(2, "copy to the device"), (3, "launch a kernel"), (4, "copy from the device")]
)
def test_a_command_that_fails_after_it_was_queued_is_an_error(shim, index, operation):
    shim["events_left"] = index  # the first event is the upload of the constants
    with pytest.raises(DeviceError, match=rf"could not {operation} \(CL_OUT_OF_RESOURCES\)"):
        run_silu(open_untested_device())


def test_a_step_starts_before_all_of_it_is_queued(shim):
    ops = [Input("x", 4)]
    weight = Weight("w", 4, 4, None)
    for _ in range(50):
        ops.append(Linear("", 4, ops[-1], weight))
    device, shim["max_unflushed"] = open_untested_device(), 0
    device_weights = upload_matrices(device, {weight: make_matrix(weight, Format.int8)})
    run_program(
        device,
        Program.from_values(ops[:1], ops[1:], ops[-1:]),
        device_weights,
        [tiny.make_random_array("x", 1, 4)],
        "int16",
    )
    assert shim["max_unflushed"] == 32  # of 100


def test_the_kernel_cache_skips_compilation_and_survives_corruption(shim, tmp_path, monkeypatch):
    def count_compilations():
        shim["sources"] = 0
        np.testing.assert_allclose(
            run_silu(open_untested_device()), [[0.7310586, 1.7615942, 2.8577224, 3.9280552]], 1e-6
        )
        return shim["sources"]

    monkeypatch.setenv("EDGEINFER_CACHE", str(tmp_path))
    assert [count_compilations(), count_compilations()] == [1, 0]
    [file] = (tmp_path / "kernels").iterdir()
    for corrupt in (lambda data: data[: len(data) // 2], lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda _: b""):
        file.write_bytes(corrupt(file.read_bytes()))
        assert [count_compilations(), count_compilations()] == [1, 0]
    monkeypatch.setenv("EDGEINFER_CACHE", str(file))  # where not even root can create a directory
    assert [count_compilations(), count_compilations()] == [1, 1]


def test_a_kernel_that_does_not_build_reports_its_build_log(shim, monkeypatch):
    monkeypatch.setattr(opencl_kernels, "read_source", lambda kernel: "kernel void tokenwise() { no_such_name = 1; }")
    with pytest.raises(DeviceError, match=r"could not build the kernel tokenwise for .*no_such_name") as error_info:
        opencl.open_device("", CpuDevice(1))
    assert "\n" not in str(error_info.value)


# Each fault affects one kernel variant, so the others come from the driver's cache.
@pytest.mark.parametrize(
    ("kernel", "condition", "correct", "faulty"),
    [
        ("attention_merge", "1", "partial[1]", "2 * partial[1]"),
        ("attention", "!KV_FLOAT32 && QUERIES > 1", "LOAD_LOCAL(result), sums[q]", "(Floats)(0), sums[q]"),
        ("matmul", "!QUANTIZED && ROWS == 1", "format == FLOAT16", "0"),
        ("causal_conv", "1", "!token.resets_state", "0"),
    ],
    ids=["split attention", "page after page", "one row by float16", "recurrent state"],
)
def test_a_device_that_computes_incorrectly_is_rejected(shim, monkeypatch, kernel, condition, correct, faulty):
    read_source, text = opencl_kernels.read_source, opencl_kernels.read_source(kernel)
    assert correct in text
    faulty_source = f"#if {condition}\n{text.replace(correct, faulty)}#else\n{text}#endif\n"
    monkeypatch.setattr(
        opencl_kernels, "read_source", lambda name: faulty_source if name == kernel else read_source(name)
    )
    shim.override_queries({COMPUTE_UNITS: 64})  # enough to split attention
    with pytest.raises(DeviceError, match="incorrect results in its self-test"):
        opencl.open_device("", CpuDevice(1))


# These follow the extensions' specifications. No such hardware runs here.
FAKE_BUILTINS = """
int sum4(int4 v) { return v.x + v.y + v.z + v.w; }
#define arm_dot(a, b) sum4(convert_int4(a) * convert_int4(b))
#define arm_dot_acc(a, b, c) (arm_dot(a, b) + (c))
#define qcom_dot8_acc(a, b, c) (sum4(convert_int4(as_char4(a)) * convert_int4(as_uchar4(b))) + (c))
"""
# Replaces the tokenwise kernel, and compiles ten times faster than matmul.
DOT_PROBE = """
KERNEL tokenwise(global float* arena, global const float* constants, global float* cache, TokenwiseJob job) {
  global const uint* x = (global const uint*)get_row(arena, job.items[0].x, get_group_id(0));
  if (LOCAL_ID == 0) vstore4((float4)(add_dot(-1000, x[0], x[1])), 0, get_row(arena, job.items[0].y, get_group_id(0)));
}
"""


@pytest.mark.parametrize("dot", ["arm", "arm_accumulate", "qualcomm"])
def test_the_vendors_dot_products_are_used_as_specified(shim, monkeypatch, dot):
    shim.override_queries(GPU | {EXTENSIONS: opencl_kernels._DOT_EXTENSIONS[dot]})
    tuning = opencl_kernels.list_tunings(opencl._find_devices(opencl._get_library_path())[0])[0]
    assert tuning.dot == dot
    dots = tuning.get_source("matmul").partition('#line 1 "matmul.cl"')[0]
    monkeypatch.setattr(opencl_kernels, "read_source", lambda _: FAKE_BUILTINS + dots + DOT_PROBE)
    codes = np.random.default_rng(0).integers(-128, 128, (100, 4, 4), np.int8)
    codes[:4, :2] = np.int8([[-128, -128], [-128, 127], [127, -128], [127, 127]])[..., None]
    actual = run_silu(open_untested_device(tuning), codes.view(np.float32)[..., 0])
    np.testing.assert_array_equal(actual[:, 0], (codes[:, 0].astype(int) * codes[:, 1]).sum(axis=1) - 1000)


def test_an_extension_that_works_is_selected(shim, monkeypatch):
    monkeypatch.setattr(
        opencl_kernels.Tuning, "get_source", opencl_kernels.Tuning(64).get_source
    )  # plain, and built already
    shim.override_queries(GPU | {EXTENSIONS: "cl_qcom_dot_product8 cl_arm_integer_dot_product_int8"})
    assert opencl.open_device("", CpuDevice(1)).tuning.dot == "arm"


def test_an_extension_that_does_not_build_is_skipped(shim):
    shim.override_queries(GPU | {EXTENSIONS: "cl_qcom_dot_product8"})
    if "QUALCOMM" in opencl._find_devices(opencl._get_library_path())[0].platform:
        pytest.skip("here it builds")
    assert opencl.open_device("", CpuDevice(1)).tuning.dot == "plain"


class TestDeviceSelection:
    @pytest.fixture
    def discrete_gpu(self, monkeypatch):
        """Runs the device probe in this process, with a small memory requirement."""
        monkeypatch.setattr(opencl, "_may_have_gpu", lambda: True)
        monkeypatch.setattr(opencl, "list_devices", opencl._probe_devices)
        monkeypatch.setattr(opencl, "_WORKING_BYTES", 2 << 20)

    @pytest.mark.parametrize(
        ("values", "reason"),
        [
            ({TYPE: 2}, "not a GPU"),
            (GPU | {SHARED: 1}, "shares the CPU's memory"),
            (GPU | {SHARED: 0, MEMORY: 11 << 20}, "cannot allocate 12 MiB"),
        ],
    )
    def test_auto_skips_unsuitable_devices(self, shim, discrete_gpu, values, reason):
        shim.override_queries(values)
        entry = opencl.list_devices(10 << 20)[0]
        assert not entry["automatic"]
        assert reason in entry["reason"]

    def test_auto_selects_a_discrete_gpu_if_its_memory_is_faster(self, shim, discrete_gpu, monkeypatch):
        shim.override_queries(GPU | {SHARED: 0})
        assert opencl._measure_cpu_bandwidth() > 0
        monkeypatch.setattr(opencl, "_measure_cpu_bandwidth", lambda: 1)
        assert opencl.open_auto_device(CpuDevice(1), 1 << 20).name == "opencl"
        monkeypatch.setattr(opencl, "_measure_cpu_bandwidth", lambda: 1e15)
        assert opencl.open_auto_device(CpuDevice(1), 1 << 20) is None
        assert "too low to outperform the CPU's 1,000,000 GB/s" in opencl.list_devices(0)[0]["reason"]

    def test_list_devices_survives_a_driver_crash(self, shim):
        shim.override_queries({"SHIM_CRASH": 1})
        [entry] = opencl.list_devices()
        assert not entry["automatic"]
        assert "driver crashed" in entry["reason"]

    def test_the_child_process_lists_the_same_devices(self, shim):
        shim.override_queries({TYPE: 2, MEMORY: 1 << 30})
        assert opencl.list_devices() == opencl._probe_devices(0)

    def test_without_a_gpu_no_driver_is_loaded(self, monkeypatch):
        monkeypatch.setattr(opencl, "_may_have_gpu", lambda: False)
        monkeypatch.setattr(opencl, "list_devices", None)
        assert opencl.open_auto_device(CpuDevice(1), 1) is None

    @pytest.mark.parametrize(
        ("address", "kind", "vendor", "driver", "found"),
        [
            ("0000:01:00.0", "0x030000", "0x10de", True, True),
            ("0000:01:00.0", "0x030000", "0x10de", False, False),
            ("0000:03:00.0", "0x030000", "0x8086", True, True),
            ("0000:00:02.0", "0x030000", "0x8086", True, False),
            ("0000:01:00.1", "0x040300", "0x1002", True, False),
        ],
    )
    def test_gpus_are_found_in_sysfs(self, tmp_path, monkeypatch, address, kind, vendor, driver, found):
        for name in ("EDGEINFER_OPENCL_LIBRARY", "OCL_ICD_VENDORS", "OCL_ICD_FILENAMES"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(sys, "prefix", str(tmp_path))
        files = {f"sys/bus/pci/devices/{address}/class": kind, f"sys/bus/pci/devices/{address}/vendor": vendor}
        for name, text in (files | ({"etc/OpenCL/vendors/a.icd": ""} if driver else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        assert opencl._may_have_gpu(tmp_path) == found

    def test_without_a_loader_a_named_device_raises(self, monkeypatch, tmp_path, tiny_llama):
        monkeypatch.setenv("EDGEINFER_OPENCL_LIBRARY", str(tmp_path / "absent.so"))
        with pytest.raises(DeviceError, match=r"absent\.so.*install the GPU's OpenCL driver"):
            edgeinfer.load(tiny_llama, device="opencl")

    def test_without_a_driver_list_devices_reports_the_reason(self, shim_path, monkeypatch, tmp_path):
        monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
        monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
        [entry] = opencl.list_devices()
        assert entry["device"] is None
        assert "finds no OpenCL device" in entry["reason"]

    @pytest.mark.parametrize("detail", ["99", "-1", "x", "٣", "9" * 5000])
    def test_an_unknown_device_is_rejected(self, shim_path, detail):
        with pytest.raises(DeviceError, match="there is no device"):
            opencl.open_device(detail, CpuDevice(1))


@pytest.mark.skipif(not OCLGRIND.exists(), reason="Oclgrind is not installed")
class TestOclgrind:
    @staticmethod
    def run_oclgrind(tmp_path, *arguments, **settings):
        """Returns Oclgrind's log, because its exit status is 0 even if it finds errors."""
        checks = dict.fromkeys(["OCLGRIND_DATA_RACES", "OCLGRIND_CHECK_API", "OCLGRIND_UNIFORM_WRITES"], "1")
        limits = {"OCLGRIND_COMPUTE_UNITS": "8", "OCLGRIND_MAX_ERRORS": "3", "OCLGRIND_LOG": str(tmp_path / "log")}
        environment = os.environ | checks | limits | settings | {"OCL_ICD_VENDORS": str(OCLGRIND)}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        command = [sys.executable, "-m", "support.opencl_programs", *map(str, arguments)]
        child = subprocess.run(command, env=environment, capture_output=True, text=True)
        return (tmp_path / "log").read_text() + (f"failed: {child.stderr}" if child.returncode else "")

    def test_no_race_overrun_or_misuse(self, tmp_path):
        assert self.run_oclgrind(tmp_path, 32) == ""

    def test_a_missing_barrier_is_found(self, tmp_path):
        assert "data race" in self.run_oclgrind(
            tmp_path, 32, "attention.cl", 1, OCLGRIND_MAX_ERRORS="1", OCLGRIND_QUICK="1"
        )
