"""The load cache: quantized matrices in the packed format. Any cache failure falls back to quantizing again."""

import hashlib
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from edgeinfer.checkpoint.packed import MANIFEST, TENSORS, PackedModel, PackedWriter
from edgeinfer.checkpoint.safetensors import TensorSpec
from edgeinfer.common.errors import CheckpointError, UnsupportedError
from edgeinfer.common.filesystem import create_staging_directory, get_cache_directory, remove_stale_staging_directories

MAX_BYTES = 16 << 30
# The cache takes at most this share of the space that the disk has for it.
_DISK_FRACTION = 0.5

CACHE_MISS_ERRORS = (OSError, CheckpointError, UnsupportedError)


def _compute_build_digest(package: Path) -> list[int]:
    """Returns checksums that identify this build. Modification times cannot: some installers make them all equal."""
    files = (path for path in package.rglob("*") if path.suffix in (".py", ".so", ".txt") and path.is_file())
    return sorted(zlib.crc32(path.read_bytes()) for path in files)


# Computed at import, since the package may be upgraded while the process runs.
_BUILD = _compute_build_digest(Path(__file__).parents[1])


def list_entries() -> dict[Path, int]:
    """Returns each entry's size, least recently used first. Other files in the directory are never listed."""
    found = []
    with suppress(OSError):
        for path in (get_cache_directory() / "weights").iterdir():
            with suppress(OSError):  # another process may be evicting it
                if re.fullmatch("[0-9a-f]{64}", path.name) and not path.is_symlink():
                    sizes = {file.name: file.stat().st_size for file in path.iterdir()}
                    if sizes and sizes.keys() <= {MANIFEST, TENSORS}:
                        found.append((path.stat().st_mtime_ns, path, sum(sizes.values())))
    return {path: size for _, path, size in sorted(found)}


def get_size_limit() -> int:
    """Returns the total size limit of the entries in bytes, or 0 if the directory cannot be written or created."""
    cache_directory = get_cache_directory().absolute() / "weights"
    with suppress(OSError):
        nearest = next(path for path in (cache_directory, *cache_directory.parents) if path.exists())
        if nearest.is_dir() and os.access(nearest, os.W_OK):
            return min(
                MAX_BYTES, int((shutil.disk_usage(nearest).free + sum(list_entries().values())) * _DISK_FRACTION)
            )
    return 0


class Entry:
    def __init__(self, fingerprint: str, precision: str, isa: str) -> None:
        # Kernel sets round floats differently, and so calibrate to slightly different weights.
        key = hashlib.sha256(f"{fingerprint} {precision} {isa} {_BUILD}".encode()).hexdigest()
        self.path = get_cache_directory() / "weights" / key
        self._precision = precision

    def open(self) -> PackedModel:
        """Raises one of `CACHE_MISS_ERRORS` if the entry is missing or unusable."""
        with suppress(OSError):
            os.utime(self.path)
        return PackedModel(self.path)

    @contextmanager
    def write(self, tensors: Mapping[str, TensorSpec]) -> Iterator[Callable[[str, NDArray[Any]], None]]:
        """Yields a function that appends rows. They replace the entry only if every write succeeds."""
        writer: PackedWriter | None = None

        def append(name: str, rows: NDArray[Any]) -> None:
            nonlocal writer
            try:
                if writer:
                    writer.append(name, rows)
            except OSError:
                writer = None
                stack.close()  # frees the disk space now, not when the load ends

        with ExitStack() as stack:
            with suppress(OSError):
                shutil.rmtree(self.path, ignore_errors=True)
                remove_stale_staging_directories(self.path.parent)
                partial = stack.enter_context(create_staging_directory(self.path.parent))
                candidate = PackedWriter(partial, self._precision, tensors)
                writer = candidate if _evict_entries(candidate.size) else None
            yield append
            with suppress(OSError):  # also when another process has just made the same entry
                if writer:
                    writer.finish(durable=False)  # the checksums detect a write lost to a power failure
                    partial.rename(self.path)


def _evict_entries(size: int) -> bool:
    entry_sizes = list_entries()
    available_bytes = get_size_limit() - size
    if available_bytes < 0:
        return False
    used = sum(entry_sizes.values())
    for path, entry_size in entry_sizes.items():
        if used > available_bytes:
            shutil.rmtree(path, ignore_errors=True)
            used -= entry_size
    return True
