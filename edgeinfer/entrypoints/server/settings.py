"""The operator's settings and the fixed limits. The command line imports this module, so it has no heavy imports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_TOOLS_CHARACTERS = 256 * 2**10  # Includes descriptions. Schemas have their own limits, in the Python API too.
MAX_JSON_VALUES = 2**20  # A parsed value takes up to 30 times its size in the body.
MAX_CHARACTERS_PER_TOKEN = 32  # No real text is as dense, and tokenizing 30 MB takes a minute.
MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 1024
MAX_TOP_LOGPROBS = 20
MAX_MEGAPIXELS = 65  # A PNG of 100 kB can hold this many, and each pixel takes 4 bytes to decode.

UPLOAD_IDLE_TIMEOUT_SECONDS = 30.0
UPLOAD_TIMEOUT_SECONDS = 600.0
MIN_UPLOAD_BYTES_PER_SECOND = 8 * 2**10  # Without a minimum, an occasional byte would defeat the idle timeout.
MAX_CONCURRENT_UPLOADS = 256  # Each holds a file descriptor, of which a process usually has 1,024.
SEND_TIMEOUT_SECONDS = 60.0  # For a client to read more of its response, or to acknowledge a TCP keepalive.

# The generation options for which the operator may set defaults. The others belong to a request.
CONFIGURABLE_OPTIONS = (
    "max_new_tokens",
    "max_time",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "speculate",
    "split_images",
    "max_pixels",
)


@dataclass(frozen=True, slots=True)
class Settings:
    model_names: Sequence[str]  # The first is the primary name; "*" matches any.
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: Sequence[str] = ()
    default_options: Mapping[str, Any] = field(default_factory=dict)
    max_body_mib: int = 32
    max_images: int = 16
    max_queue: int = 128
    grace: float = 10.0  # Seconds for requests to finish after SIGTERM.
    step_timeout: float = 300.0  # Seconds after which a step counts as hung. A slow board's longest takes far less.
