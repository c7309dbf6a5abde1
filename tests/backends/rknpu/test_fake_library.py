"""The fake library behaves as the real one does, and detects each misuse that it claims to."""

import ctypes
import os
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint64, c_void_p, create_string_buffer

import numpy as np
import pytest

from support import REPOSITORY_ROOT

VENDOR_VECTORS = REPOSITORY_ROOT.parent / "shared/rknpu/layout_vectors.npz"
A, B, C = range(3)
ATTRIBUTE_BYTES = 332
SYNC_TO_DEVICE = 1


class Context:
    """A matmul context with its three buffers bound."""

    def __init__(self, library, m=5, k=96, n=64, type=2, b_layout=1, quantization=0, domain=0, reserved=b""):
        self.library = library
        self.handle = c_uint64()
        self.attributes = create_string_buffer(3 * ATTRIBUTE_BYTES)
        self.buffers = []
        library.rknn_create_mem.restype = c_void_p
        info = struct.pack("<4i4hih34s", m, k, n, type, b_layout, quantization, 1, 0, domain, 0, reserved)
        with ThreadPoolExecutor(1) as thread:  # the call renices its thread
            self.status = thread.submit(library.rknn_matmul_create, byref(self.handle), info, self.attributes).result()
            self.creator_nice = thread.submit(os.getpriority, os.PRIO_PROCESS, 0).result()
        if self.status == 0:
            for operand in (A, B, C):
                self.bind_buffer(self.allocate_buffer(self.get_size(operand)), operand)

    def call(self, name, *arguments):
        return getattr(self.library, f"rknn_{name}")(self.handle, *arguments)

    def get_size(self, operand):
        return struct.unpack_from("<I", self.attributes, ATTRIBUTE_BYTES * operand + 324)[0]

    def allocate_buffer(self, size):
        self.buffers.append(c_void_p(self.call("create_mem", size)))
        return self.buffers[-1]

    def bind_buffer(self, buffer, operand, attribute_owner=None):
        attributes = (attribute_owner or self).attributes
        return self.call("matmul_set_io_mem", buffer, byref(attributes, ATTRIBUTE_BYTES * operand))

    def get_view(self, operand):
        address = c_void_p.from_address(self.buffers[operand].value).value
        return np.ctypeslib.as_array((ctypes.c_uint8 * self.get_size(operand)).from_address(address))

    def run_matmul(self, a, b, sync_b=True):
        self.get_view(A)[:] = a.ravel().view(np.uint8)
        self.get_view(B)[:] = b.ravel().view(np.uint8)
        if sync_b:
            self.call("mem_sync", self.buffers[B], SYNC_TO_DEVICE)
        assert self.call("matmul_run") == 0
        return self.get_view(C).copy()


@pytest.fixture
def create_context(fake_npu):
    contexts = []

    def create_context(**parameters):
        contexts.append(Context(fake_npu.library, **parameters))
        return contexts[-1]

    yield create_context
    for context in contexts:
        if context.status == 0:
            for buffer in context.buffers:
                context.call("destroy_mem", buffer)
            context.call("matmul_destroy")


def make_operands(dtype=np.int8, a_tile=16, b_tile=32):
    """Returns A, B and C in their native layouts, and B in row-major order."""
    random = np.random.default_rng(0)
    a = random.integers(-100, 100, (5, 96))
    b = random.integers(-100, 100, (96, 64))
    native_a = a.reshape(5, -1, a_tile).transpose(1, 0, 2).astype(dtype)
    native_b = b.reshape(3, 32, -1, b_tile).transpose(2, 0, 3, 1).astype(dtype)
    native_c = (a @ b).reshape(5, -1, 4).transpose(1, 0, 2).ravel()
    return native_a, native_b, native_c, b.astype(dtype)


@pytest.mark.parametrize(
    ("type", "layout", "output_dtype"), [(2, (np.int8, 16, 32), np.int32), (1, (np.float16, 8, 16), np.float32)]
)
def test_matmul_is_exact(create_context, type, layout, output_dtype):
    a, b, expected, _ = make_operands(*layout)
    np.testing.assert_array_equal(create_context(type=type).run_matmul(a, b).view(output_dtype), expected)


@pytest.mark.skipif(not VENDOR_VECTORS.exists(), reason="the vectors are not part of the project")
@pytest.mark.parametrize(("type", "name"), [(2, "i8"), (1, "f16")])
def test_matmul_matches_the_vendor_demo(create_context, type, name):
    a, b, expected = (np.load(VENDOR_VECTORS)[f"{name}_{operand}_native"] for operand in "ABC")
    np.testing.assert_array_equal(create_context(type=type).run_matmul(a, b).view(expected.dtype), expected)


@pytest.mark.parametrize("b_layout", [0, 1])
def test_writes_to_b_take_effect_when_it_is_bound(create_context, b_layout):
    a, native_b, expected, row_major_b = make_operands()
    b = native_b if b_layout else row_major_b
    context = create_context(b_layout=b_layout)
    assert (context.run_matmul(a, b, sync_b=not b_layout).view(np.int32) != expected).mean() > 0.9
    context.bind_buffer(context.buffers[B], B)
    np.testing.assert_array_equal(context.run_matmul(a, b, sync_b=False).view(np.int32), expected)


def test_binding_b_syncs_its_whole_buffer_and_a_run_syncs_a_and_c(fake_npu, create_context):
    context = create_context()
    buffers = [context.allocate_buffer(10_000) for _ in (A, B, C)]
    fake_npu.read_counters()
    for operand in (A, B, C, B):
        context.bind_buffer(buffers[operand], operand)
    assert fake_npu.read_counters()["synced_bytes"] == 20_000
    context.call("matmul_run")
    assert fake_npu.read_counters()["synced_bytes"] == context.get_size(A) + context.get_size(C)


@pytest.mark.parametrize(("m", "k", "pass_count"), [(128, 1024, 1), (132, 1024, 2), (512, 1536, 7), (512, 3584, 15)])
def test_weight_passes_match_the_real_library(fake_npu, create_context, m, k, pass_count):
    create_context(m=m, k=k, n=32).call("matmul_run")
    assert fake_npu.read_counters()["weight_bytes"] == pass_count * k * 32


def test_creating_a_context_renices_the_calling_thread(create_context):
    assert create_context().creator_nice in (-19, 19)


@pytest.mark.parametrize("parameters", [{"type": 5}, {"k": 48}, {"n": 48}, {"m": 0}, {"domain": 16}, {"domain": -1}])
def test_invalid_parameters_are_rejected(create_context, parameters):
    assert create_context(**parameters).status == -5


def test_a_missing_core_fails_only_the_run(create_context, chip):
    context = create_context()
    accepted = [mask for mask in (0, 1, 2, 3, 7, 0xFFFF, 4) if context.call("matmul_set_core_mask", mask) == 0]
    assert accepted == [0, 1, 2, 4]
    assert context.call("matmul_run") == {"rk3588": 0, "rk3576": -1}[chip]


def free_buffer_twice(context):
    buffer = context.buffers.pop()
    context.call("destroy_mem", buffer)
    context.call("destroy_mem", buffer)


def run_with_freed_buffer(context):
    context.call("destroy_mem", context.buffers.pop())
    context.call("matmul_run")


def bind_short_buffer(context):
    context.bind_buffer(context.allocate_buffer(479), A)


def bind_with_foreign_attributes(context, other_context):
    context.bind_buffer(context.buffers[A], A, attribute_owner=other_context)


MISUSES = {
    "above this chip's": lambda create: create(k=8224),
    "above 512": lambda create: create(m=513),
    "quantization field": lambda create: create(quantization=2),
    "reserved byte 31": lambda create: create(reserved=b"\0\1"),
    "of another context": lambda create: bind_with_foreign_attributes(create(), create()),
    "needs 480 bytes": lambda create: bind_short_buffer(create()),
    "another domain": lambda create: create().bind_buffer(create(domain=1).buffers[A], A),
    "freed or never": lambda create: free_buffer_twice(create()),
    "unbound or freed": lambda create: run_with_freed_buffer(create()),
    "through another context": lambda create: create().call("destroy_mem", create().buffers[A]),
    "at an offset": lambda create: create().call("create_mem_from_fd", 0, None, 64, 64),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_recorded(fake_npu, create_context, message):
    MISUSES[message](create_context)
    assert message in fake_npu.read_report()["first_violation"]


@pytest.mark.parametrize("message", ["in use on another thread", "while 0 is busy", "being written"])
def test_misuse_during_a_run_is_recorded(fake_npu, create_context, message):
    running = create_context()
    in_other_domain = create_context(domain=1)
    sharing_c = create_context()
    sharing_c.bind_buffer(running.buffers[C], C)
    fake_npu.configure(fault="hang", times=1)
    thread = threading.Thread(target=running.call, args=["matmul_run"])
    thread.start()
    while not fake_npu.read_counters()["faults"]:
        time.sleep(0.001)
    contexts = {"in use on another thread": running, "while 0 is busy": in_other_domain, "being written": sharing_c}
    contexts[message].call("matmul_run")
    fake_npu.configure()
    thread.join()
    assert message in fake_npu.read_report()["first_violation"]
