"""The devices that run programs, by name. Each has a module with an `open_device` function, imported on demand."""

from importlib import import_module

from edgeinfer.backends.base import Device, Executor
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.common.errors import DeviceError
from edgeinfer.common.options import format_value

__all__ = ["Device", "Executor", "select_device"]

ACCELERATORS = ("opencl", "rknpu", "torch")
_AUTOMATIC = ("opencl", "rknpu")


def select_device(name: object, cpu: CpuDevice, weight_bytes: int = 0) -> Device:
    """Returns the named device, or for "auto" the fastest one that passes its self-test and fits `weight_bytes`."""
    if name == "cpu":
        return cpu
    if name == "auto":
        offers = (import_module(f"{__name__}.{kind}.device").open_auto_device(cpu, weight_bytes) for kind in _AUTOMATIC)
        return next(filter(None, offers), cpu)
    kind, _, detail = name.partition(":") if isinstance(name, str) else ("", "", "")
    if kind not in ACCELERATORS:
        raise DeviceError(
            f"there is no device {format_value(name)}",
            hint="use 'auto', 'cpu', 'opencl', 'opencl:N', 'rknpu' or 'torch:NAME'",
        )
    device: Device = import_module(f"{__name__}.{kind}.device").open_device(detail, cpu)
    return device
