"""Model architectures. Each is a function from a builder and a config to a decoder; `registry` lists them."""

from edgeinfer.models.builder import Decoder
from edgeinfer.models.registry import build_decoder

__all__ = ["Decoder", "build_decoder"]
