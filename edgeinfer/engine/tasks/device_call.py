"""Work on the device that cannot join a decoder batch, such as one image tile's pass through the encoder."""

from collections.abc import Callable
from typing import Generic, TypeVar

from edgeinfer.common.interrupts import allow_signals
from edgeinfer.engine.request import Request

T = TypeVar("T")


class DeviceCall(Request, Generic[T]):
    """Takes a step of its own. If a signal interrupts `function`, a later step calls it again."""

    result: T

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__()
        self._function = function

    def execute(self) -> None:
        try:
            with allow_signals():
                self.result = self._function()
        except Exception as error:
            self.finish(error)
        else:
            self.finish()

    def _release_resources(self) -> None:
        del self._function
