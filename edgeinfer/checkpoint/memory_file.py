"""An in-memory buffer with the read interface of `OpenFile`."""

from pathlib import Path

from edgeinfer.checkpoint.files import OpenFile


class MemoryFile(OpenFile):
    """Lets the checkpoint readers parse bytes that came from a request. `name` appears only in error messages."""

    def __init__(self, data: bytes, name: str) -> None:
        self.path = Path(name)
        self.data = data
        self.size = len(data)

    def read_runs(self, buffer: memoryview, offsets: range) -> None:
        """Fills `buffer` with an equal share from each offset. Raises ValueError for a read past the end."""
        run_size = len(buffer) // len(offsets)
        source = memoryview(self.data)
        for index, offset in enumerate(offsets):
            if offset + run_size > self.size:
                raise ValueError(f"it ends at byte {self.size}")
            buffer[index * run_size : (index + 1) * run_size] = source[offset : offset + run_size]

    def close(self) -> None:
        """Does nothing, since there is no file descriptor."""
