"""Resolves the `kv_cache` setting of `load` to the dtype of a decoder's KV cache."""

from edgeinfer.backends.base import Device, KVCacheDtype, select_kv_cache_dtype
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.common.errors import InputError, UnsupportedError
from edgeinfer.common.options import format_value

_SETTINGS = ("auto", "int8", "int16")
# Attention over an int8 cache is faster than over an int16 cache on these kernel sets.
_FAST_INT8_KERNEL_SETS = ("neon_dot", "neon_i8mm")


def validate_kv_cache_setting(setting: object) -> None:
    if not isinstance(setting, str) or setting not in _SETTINGS:
        raise InputError(f"kv_cache is {format_value(setting)}", hint=f"use one of {', '.join(_SETTINGS)}")


def resolve_kv_cache_dtype(setting: str, precision: str, device: Device, cpu: CpuDevice) -> KVCacheDtype:
    """Returns the dtype that a valid `setting` selects for weights of `precision` on `device`."""
    supports_int8 = device.identity == cpu.identity  # only the CPU's attention kernels do, which the NPU also uses
    if setting == "int16":
        return "int16"
    if setting == "int8":
        if not supports_int8:
            raise UnsupportedError(
                f"kv_cache is 'int8', which device {device.name!r} does not support",
                hint="use kv_cache='auto', or device='cpu'",
            )
        return "int8"
    if precision != "float" and supports_int8 and cpu.kernels.name in _FAST_INT8_KERNEL_SETS:
        return "int8"
    return select_kv_cache_dtype(precision)
