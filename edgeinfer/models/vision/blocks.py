"""The blocks that image encoders share."""

import numpy as np

from edgeinfer.checkpoint import Config
from edgeinfer.ir.program import Floats, Function, Linear, Op, SpanAttention
from edgeinfer.models.attention import Heads
from edgeinfer.models.blocks import activate
from edgeinfer.models.builder import MAX_HEAD_SIZE, MAX_WIDTH, Builder
from edgeinfer.models.views import Indices, PatchKernel

MAX_PATCH_SIZE = 128


def embed_patches(
    b: Builder, name: str, width: int, size: int, *, frames: int | None = None, bias: bool, addend: Op | None = None
) -> Op:
    """Emits the patch convolution (stride equals kernel size) as a matmul with the output of a `Patcher`."""
    pixels = b.input("patches", 3 * size * size)
    shape = (width, 3, size, size) if frames is None else (width, 3, frames, size, size)
    weight = b.derived(f"{name}.weight", shape, width, pixels.width, PatchKernel)
    return b.emit(Linear(name, width, pixels, weight, b.vector(f"{name}.bias", width) if bias else None, addend))


def read_heads(config: Config, key: str, width: int, multiple: int = 2) -> Heads:
    count = config.get_size(key, limit=MAX_WIDTH // MAX_HEAD_SIZE)
    if width % (count * multiple) or width // count > MAX_HEAD_SIZE:
        raise config.make_invalid_error(
            key, f"such that the width of {width} gives heads of a multiple of {multiple} values"
        )
    return Heads(count, count, width // count)


def attend(b: Builder, name: str, q: Op, k: Op, v: Op, spans: Op, head_size: int) -> Op:
    return b.emit(SpanAttention(name, q.width, q, k, v, spans, head_size, head_size**-0.5))


def mlp(
    b: Builder,
    x: Op,
    names: tuple[str, str],
    intermediate_size: int,
    function: Function,
    width: int,
    residual: Op | None = None,
) -> Op:
    hidden = activate(b, b.linear(x, names[0], intermediate_size, bias=True), function)
    return b.linear(hidden, names[1], width, bias=True, addend=residual)


def make_full_spans(token_count: int, key_count: int | None = None) -> Floats:
    """Returns attention spans in which each token attends to the first `key_count` tokens (default: all)."""
    return np.tile(np.array([0, key_count or token_count], np.float32), (token_count, 1))


def make_group_spans(groups: Indices) -> Floats:
    """Returns attention spans in which each token attends to its own group. `groups` must be sorted."""
    return np.stack([groups.searchsorted(groups), groups.searchsorted(groups, "right")], axis=1).astype(np.float32)
