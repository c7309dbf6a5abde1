"""The resources that several models share: CPU threads, devices, the lock that serializes steps, and memory."""

from __future__ import annotations

from edgeinfer import backends
from edgeinfer.backends import Device
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.common.concurrency import FairRLock
from edgeinfer.engine.memory_budget import MemoryBudget


class Runtime:
    """Each engine retains its runtime, and the last one to release it closes the devices and stops the threads.

    `lock` guards the devices and every engine's scheduler and KV cache. It is fair, so the steps of several models
    alternate, and nothing may hold it for longer than a step.
    """

    def __init__(self, thread_count: int | None = None, memory_limit_bytes: int | None = None) -> None:
        self.cpu = CpuDevice(thread_count)
        self.lock = FairRLock()
        self.memory = MemoryBudget(memory_limit_bytes)
        self._devices: dict[str, Device] = {}
        self._ref_count = 0

    def open_device(self, name: str, weight_bytes: int) -> Device:
        """Returns the device that `load(device=name)` means. The first model's `weight_bytes` decide "auto"."""
        if not isinstance(name, str) or name not in self._devices:  # `select_device` rejects other types
            self._devices[name] = backends.select_device(name, self.cpu, weight_bytes)
        return self._devices[name]

    def retain(self) -> None:
        with self.lock:
            self._ref_count += 1

    def release(self) -> None:
        with self.lock:
            self._ref_count -= 1
            if not self._ref_count:
                while self._devices:
                    self._devices.popitem()[1].close()
                self.cpu.close()
