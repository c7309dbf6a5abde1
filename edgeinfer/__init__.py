"""Fast language models on small machines, from the checkpoint as downloaded."""

from importlib import import_module
from typing import TYPE_CHECKING

from edgeinfer.common.errors import (
    CheckpointError,
    ContextLengthError,
    DeviceError,
    EmbeddingsWarning,
    Error,
    InputError,
    InputTypeError,
    NotFoundError,
    NumericError,
    OutOfMemoryError,
    StorageError,
    UnsupportedError,
)

__all__ = [
    "CheckpointError",
    "Chunk",
    "ContextLengthError",
    "DeviceError",
    "Embeddings",
    "EmbeddingsWarning",
    "Error",
    "InputError",
    "InputTypeError",
    "Logprob",
    "Model",
    "NotFoundError",
    "NumericError",
    "OutOfMemoryError",
    "Output",
    "Result",
    "Session",
    "Stats",
    "StorageError",
    "ToolCall",
    "UnsupportedError",
    "bench",
    "doctor",
    "embed",
    "load",
    "pack",
    "run",
    "verify",
]

if TYPE_CHECKING:
    from edgeinfer.api.diagnostics.bench import bench
    from edgeinfer.api.diagnostics.doctor import doctor
    from edgeinfer.api.diagnostics.verify import verify
    from edgeinfer.api.loading import load
    from edgeinfer.api.model import Model
    from edgeinfer.api.packing import pack
    from edgeinfer.api.session import Session
    from edgeinfer.api.shortcuts import embed, run
    from edgeinfer.common.results import Chunk, Logprob, Output, Result, Stats, ToolCall
    from edgeinfer.embeddings import Embeddings

    __version__: str
else:
    _LAZY_MODULES = {
        **dict.fromkeys(("Chunk", "Logprob", "Output", "Result", "Stats", "ToolCall"), "common.results"),
        "Embeddings": "embeddings",
        "Model": "api.model",
        "Session": "api.session",
        "bench": "api.diagnostics.bench",
        "doctor": "api.diagnostics.doctor",
        "embed": "api.shortcuts",
        "load": "api.loading",
        "pack": "api.packing",
        "run": "api.shortcuts",
        "verify": "api.diagnostics.verify",
    }

    # Importing NumPy and the rest takes most of a second on a board, so it is deferred until a name needs them.
    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name in _LAZY_MODULES:
            return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
