"""Detects a Rockchip NPU's kernel driver, so that the vendor's library is never loaded on a machine without one.

`root` is the directory that contains `sys`, `proc` and `dev`.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from edgeinfer.common.errors import DeviceError

CHIPS = ("rk3588", "rk3576")
MAX_DOMAIN_COUNT = 16
_MIN_VERSION_WITH_DOMAINS = (0, 9, 8)  # Rockchip requires it for its own models of over 4 GB


@dataclass(frozen=True)
class Driver:
    name: str  # "rknpu" is Rockchip's, and "rocket" is mainline Linux's
    nodes: list[Path]  # the NPU's device nodes, in the order in which the library tries them
    version: str | None
    chip: str | None

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name

    @property
    def domain_count(self) -> int:
        """The number of IOMMU domains that this version supports reliably."""
        is_old = self.version and tuple(map(int, self.version.split("."))) < _MIN_VERSION_WITH_DOMAINS
        return 1 if is_old else MAX_DOMAIN_COUNT

    def find_accessible_node(self) -> Path | None:
        """Returns a node that this user may open, or None if no node is known. Raises if the NPU cannot be used."""
        if self.name == "rocket":
            raise DeviceError(
                "the NPU has the mainline driver, rocket, which edgeinfer does not use",
                hint='boot a vendor kernel with the rknpu driver, or use device="cpu"',
            )
        if self.chip and self.chip not in CHIPS:
            raise DeviceError(
                f"this is an {self.chip}, and only the NPUs of {' and '.join(CHIPS)} are supported",
                hint='use device="cpu"',
            )
        if not self.nodes:
            return None
        existing_nodes = [node for node in self.nodes if node.exists()]
        if not existing_nodes:
            raise DeviceError(
                f"the NPU's {self.nodes[0]} is missing",
                hint=f"in a container, pass it in, as with `docker run --device {self.nodes[0]}`",
            )
        for node in existing_nodes:
            if os.access(node, os.R_OK | os.W_OK):
                return node
        raise DeviceError(
            f"this user has no permission to open the NPU's {existing_nodes[0]}",
            hint=f"run `sudo usermod -aG {_get_group_name(existing_nodes[0])} $USER`, and log in again",
        )


class Clock(NamedTuple):
    current_hertz: int
    max_hertz: int


def find_driver(root: Path) -> Driver | None:
    # The library opens /dev/rknpu or else a DRM card. It never opens a render node.
    cards = [
        card
        for card in sorted((root / "sys/class/drm").glob("card*"))
        if _search_files("(?im)^DRIVER=rknpu$", card / "device/uevent")
    ]
    nodes = [root / "dev/dri" / card.name for card in cards]
    if (root / "sys/class/misc/rknpu").exists():
        nodes.insert(0, root / "dev/rknpu")
    # Mainline's driver, and some builds of Rockchip's, attach their node to a device that names no driver.
    drivers = root / "sys/bus/platform/drivers"
    devices = [card / "device" for card in cards] + sorted((drivers / "RKNPU").glob("*.npu"))
    if nodes or devices:
        version_files = ("sys/module/rknpu/version", "proc/rknpu/version", "sys/kernel/debug/rknpu/version")
        version = _search_files(r"\d+\.\d+\.\d+", *(root / name for name in version_files))
        return Driver("rknpu", nodes, version, _read_chip(root, devices))
    if any((drivers / "rocket").glob("*.npu")):
        return Driver("rocket", [], None, _read_chip(root, []))
    return None


def read_clock(root: Path) -> Clock | None:
    for directory in (root / "sys/class/devfreq").glob("*.npu"):
        current = _search_files(r"\d+", directory / "cur_freq")
        maximum = _search_files(r"\d+", directory / "max_freq")
        if current and maximum:
            return Clock(int(current), int(maximum))
    return None


def _read_chip(root: Path, devices: list[Path]) -> str | None:
    """Returns the chip's name from the device tree, or from the NPU's `devices` in sysfs, since Docker hides the tree.

    The tree's last compatible entry names the chip. A letter after the number marks a variant with the same NPU.
    """
    chip = _search_files(r"(?<=rockchip,)r[kv]\d{4}(?=[a-z]?\0?$)", root / "proc/device-tree/compatible")
    uevent_files = (device / "uevent" for device in devices)
    return chip or _search_files(r"(?<==rockchip,)r[kv]\d{4}(?=[a-z]?-rknpu\b)", *uevent_files)


def _search_files(pattern: str, *paths: Path) -> str | None:
    """Returns the first match in the readable files among `paths`."""
    for path in paths:
        with suppress(OSError):
            if match := re.search(pattern, path.read_text("latin-1")):
                return match[0]
    return None


def _get_group_name(node: Path) -> str:
    try:
        return node.group()
    except KeyError:
        return str(node.stat().st_gid)
