"""Detection of the driver, the chip, the device node and the library, on replicas of a board's /sys, /proc and /dev."""

import os

import pytest

import edgeinfer
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.backends.rknpu import device as rknpu
from edgeinfer.backends.rknpu.driver import find_driver
from edgeinfer.common.errors import DeviceError
from support import tiny

DEVICE_TREE = {"proc/device-tree/compatible": "rockchip,rk3588s-orangepi-5\0rockchip,rk3588\0"}
SYSFS = {
    "sys/class/drm/card0/device/uevent": "DRIVER=rockchip-drm\n",
    "sys/class/drm/card1/device/uevent": "DRIVER=RKNPU\nOF_NAME=npu\n",
    "sys/class/drm/renderD129/device/uevent": "DRIVER=RKNPU\nOF_NAME=npu\n",
    "sys/module/rknpu/version": "0.9.8\n",
}
NODES = {"dev/dri/card0": "", "dev/dri/card1": "", "dev/dri/renderD129": ""}
BOARD = DEVICE_TREE | SYSFS | NODES


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def open_npu():
    return rknpu.open_device("", CpuDevice(1))


def test_a_board_is_described(fake_npu, system_root):
    clock = "sys/class/devfreq/fdab0000.npu"
    write_files(system_root, BOARD | {f"{clock}/cur_freq": "300000000\n", f"{clock}/max_freq": "1000000000\n"})
    entry = rknpu.get_status()
    assert entry["found"] == "rk3588, whose 3 cores passed the self-test, with driver rknpu 0.9.8, at 300 of 1000 MHz"
    assert entry["usable"]
    assert not entry["stand_in"]
    assert "governor" in entry["advice"]


def test_the_fake_library_is_reported_as_fake(fake_npu):
    entry = rknpu.get_status()
    assert entry["usable"]
    assert entry["stand_in"]
    assert "its speed is not the NPU's" in entry["found"]


def test_a_missing_npu_is_reported_only_if_requested(system_root, tiny_qwen2, caplog):
    assert rknpu.open_auto_device(CpuDevice(1), 0) is None
    assert not caplog.text
    entry = rknpu.get_status()
    assert (entry["found"], entry["advice"]) == ("none", None)
    with pytest.raises(DeviceError, match="no Rockchip NPU with the rknpu driver"):
        edgeinfer.load(tiny_qwen2, device="rknpu")
    with pytest.raises(DeviceError, match="no device 'rknpu:1'"):
        edgeinfer.load(tiny_qwen2, device="rknpu:1")


@pytest.mark.parametrize(
    ("files", "expected_node"),
    [
        (BOARD, "dev/dri/card1"),
        (SYSFS | {"dev/dri/card1": ""}, "dev/dri/card1"),
        (BOARD | {"sys/class/misc/rknpu/dev": "", "dev/rknpu": ""}, "dev/rknpu"),
        (BOARD | {"sys/class/misc/rknpu/dev": ""}, "dev/dri/card1"),
    ],
)
def test_the_node_is_the_one_that_the_library_opens(system_root, files, expected_node):
    write_files(system_root, files)
    assert find_driver(system_root).find_accessible_node() == system_root / expected_node


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"sys/bus/platform/drivers/rocket/fdab0000.npu": ""}, "rocket, which edgeinfer does not use; boot a vendor"),
        (BOARD | {"proc/device-tree/compatible": "radxa,rock3a\0rockchip,rk3568\0"}, "this is an rk3568"),
        (
            {"sys/bus/platform/drivers/RKNPU/fde40000.npu/uevent": "OF_COMPATIBLE_0=rockchip,rk3568-rknpu\n"},
            "this is an rk3568",
        ),
        (SYSFS | {"dev/dri/renderD129": ""}, r"card1 is missing.*--device \S*/dev/dri/card1"),
    ],
)
def test_an_unusable_driver_is_reported_before_the_library_is_called(fake_npu, system_root, files, message):
    write_files(system_root, files)
    with pytest.raises(DeviceError, match=message):
        open_npu()
    assert not fake_npu.read_counters()["creations"]


def test_a_permission_error_names_the_card_and_its_group(fake_npu, system_root, monkeypatch):
    write_files(system_root, BOARD)
    monkeypatch.setattr(os, "access", lambda path, _: "renderD" in str(path))  # root may open anything
    with pytest.raises(DeviceError, match=r"no permission.*card1; run `sudo usermod -aG \S+ "):
        open_npu()


def test_the_chip_is_read_from_sysfs_without_a_device_tree(system_root, chip):
    uevent = f"DRIVER=RKNPU\nOF_COMPATIBLE_0=rockchip,{chip}-rknpu\nOF_COMPATIBLE_N=1\n"
    write_files(system_root, SYSFS | {"sys/class/drm/card1/device/uevent": uevent})
    assert find_driver(system_root).chip == chip


def test_an_unnamed_chip_is_detected_from_its_cores(fake_npu, system_root, chip):
    write_files(system_root, SYSFS | NODES)
    entry = rknpu.get_status()
    assert entry["usable"]
    assert (entry["chip"], entry["cores"]) == (chip, {"rk3588": 3, "rk3576": 2}[chip])


def test_a_failing_core_of_a_named_chip_is_an_error(fake_npu, system_root):
    write_files(system_root, BOARD)
    fake_npu.configure(chip="rk3576")
    with pytest.raises(DeviceError, match=r"rknn_matmul_run returned -1 \(failure\) on core 2"):
        open_npu()


def test_an_old_driver_is_limited_to_one_domain(fake_npu, system_root, tiny_qwen2):
    write_files(system_root, BOARD | {"sys/module/rknpu/version": "0.9.6\n"})
    ids = tiny.make_prompt_ids(40)
    cpu, npu = (edgeinfer.load(tiny_qwen2, device=device, threads=1) for device in ("cpu", "rknpu"))
    with cpu, npu:
        assert (npu.forward(ids).logits == cpu.forward(ids).logits).all()
    fake_npu.shrink_domains()
    with pytest.raises(DeviceError, match=r"one NPU domain.*0\.9\.8.*update the kernel"):
        edgeinfer.load(tiny_qwen2, device="rknpu", threads=1)
    assert fake_npu.read_counters()["domains"] == 1


@pytest.mark.parametrize(
    ("library", "message"), [("/no/such/\udcff.so", "does not load"), ("libm.so.6", "lacks rknn_")]
)
def test_a_missing_or_wrong_library_is_reported(system_root, monkeypatch, library, message):
    monkeypatch.setenv("EDGEINFER_RKNN_LIBRARY", library)
    with pytest.raises(DeviceError, match=f"{message}.*; install librknnrt.so 2.1.0 or later"):
        open_npu()


def test_an_old_library_is_reported(system_root, monkeypatch, old_library_path):
    monkeypatch.setenv("EDGEINFER_RKNN_LIBRARY", str(old_library_path))
    with pytest.raises(DeviceError, match="lacks rknn_matmul_create_dynamic_shape, so it is too old"):
        open_npu()
