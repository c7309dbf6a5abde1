"""The closed flag that the parts of one engine share, without referring to the engine and forming a cycle."""

from dataclasses import dataclass
from pathlib import Path

from edgeinfer.common.errors import Error


@dataclass(slots=True)
class Lifetime:
    directory: Path
    is_closed: bool = False

    def create_error(self) -> Error:
        return Error(f"the model from {self.directory} is closed", hint="load it again")

    def require_open(self) -> None:
        if self.is_closed:
            raise self.create_error()
