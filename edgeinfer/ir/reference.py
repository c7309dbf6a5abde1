"""The float32 definition of every op, against which the executors are tested.

`run` and `evaluate` take NumPy arrays for one sequence that starts at position 0. `compute` works with any `Arrays`
and any `Context`, which is how `edgeinfer.backends.interpreter` adds a cache and PyTorch.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeinfer.ir.arrays import Array, Arrays
from edgeinfer.ir.program import (
    Activate,
    Add,
    Attention,
    DeltaRule,
    Floats,
    Linear,
    Norm,
    Op,
    Program,
    Rope,
    SpanAttention,
    Weight,
)

ReadRows = Callable[[Weight, int, int], Array]
State = tuple[Array, Array]  # of a delta rule: the last inputs of its convolution, and each head's matrix
Values = Mapping[Op, Array]

_CHUNK_VALUES = 1 << 22  # weight values converted to float32 at a time
_MAX_CHUNK_QUERIES = 128  # queries scored together; smaller chunks compute fewer masked scores


def stored_rows(weight: Weight, start: int, stop: int) -> Array:
    assert weight.tensor is not None
    return weight.tensor.read(start, stop).astype(np.float32)


def run(program: Program, inputs: Mapping[str, Array], read_rows: ReadRows = stored_rows) -> dict[str, Array]:
    values = program.bind_inputs(inputs)
    for op in program.ops:
        values[op] = evaluate(op, values, read_rows)
    return {name: values[op] for name, op in program.outputs.items()}


def evaluate(op: Op, values: Values, read_rows: ReadRows = stored_rows) -> Array:
    return compute(op, values, Context(Arrays(), read_rows))


class QueryChunk(NamedTuple):
    """Queries that are scored together, and the keys that any of them attends to."""

    queries: slice
    keys: slice
    mask: Array | None  # additive (0 or -inf), for the last keys only; every query attends to the earlier ones


class Context:
    """Supplies weights and caches to the ops. This base class treats the tokens as a whole sequence, uncached."""

    def __init__(self, xp: Arrays, read_rows: ReadRows = stored_rows) -> None:
        self.xp = xp
        self._read_rows = read_rows

    def get_constant(self, values: Floats) -> Array:
        return self.xp.upload(values)

    def apply_weight(self, x: Array, weight: Weight) -> Array:
        """Returns `x @ weight.T`."""
        row_count = max(1, _CHUNK_VALUES // weight.k)
        starts = range(0, weight.n, row_count)
        chunks = (self._read_rows(weight, start, min(start + row_count, weight.n)) for start in starts)
        return self.xp.concat([x @ chunk.T for chunk in chunks], -1)

    def run_attention(self, op: Attention, q: Array, k: Array, v: Array) -> Array:
        """`q`, `k` and `v` have shape (tokens, heads, head size)."""
        chunks = split_causal_queries(self.xp, np.arange(len(q)), op.window, q.shape[1])
        return compute_attention(self.xp, q, k.swapaxes(0, 1), v.swapaxes(0, 1), chunks, op.soft_cap)

    def get_span_chunks(self, op: SpanAttention, spans: Array, token_count: int) -> Iterable[QueryChunk]:
        return split_span_queries(self.xp, spans, token_count, op.width // op.head_size)

    def run_delta_rule(self, op: DeltaRule, x: Array, time_step: Array, beta_logit: Array) -> Array:
        return compute_delta_rule(self, op, x, time_step, beta_logit, create_state(self.xp, op))[0]


@singledispatch
def compute(op: Op, values: Values, context: Context) -> Array:
    """Returns the result of `op`, given its operands in `values`. Each op type registers its definition below."""
    raise NotImplementedError(f"{op} has no reference implementation")


def supports(op: Op) -> bool:
    return type(op) in compute.registry


@compute.register
def _evaluate_linear(op: Linear, values: Values, context: Context) -> Array:
    y = context.apply_weight(values[op.x], op.weight)
    if op.bias is not None:
        y = y + context.get_constant(op.bias)
    return y if op.addend is None else y + values[op.addend]


@compute.register
def _evaluate_norm(op: Norm, values: Values, context: Context) -> Array:
    x = values[op.x].reshape(-1, len(op.gain))
    if op.centered:
        x = x - x.mean(-1, keepdims=True)
    y = x / context.xp.sqrt((x * x).mean(-1, keepdims=True) + op.epsilon) * context.get_constant(op.gain)
    if op.bias is not None:
        y = y + context.get_constant(op.bias)
    return y.reshape(-1, op.width)


@compute.register
def _evaluate_rope(op: Rope, values: Values, context: Context) -> Array:
    x = _split_heads(values[op.x], op.head_size)
    pair_count = op.cos.width
    cos, sin = values[op.cos][:, None], values[op.sin][:, None]
    first, second = x[..., :pair_count], x[..., pair_count : 2 * pair_count]
    unrotated = [x[..., 2 * pair_count :]] if 2 * pair_count < op.head_size else []
    parts = [first * cos - second * sin, second * cos + first * sin, *unrotated]
    return context.xp.concat(parts, -1).reshape(-1, op.width)


@compute.register
def _evaluate_attention(op: Attention, values: Values, context: Context) -> Array:
    k = values[op.k] if op.key_center is None else values[op.k] - context.get_constant(op.key_center)
    q, k, v = (_split_heads(x, op.head_size) for x in (values[op.q] * op.scale, k, values[op.v]))
    return context.run_attention(op, q, k, v)


@compute.register
def _evaluate_span_attention(op: SpanAttention, values: Values, context: Context) -> Array:
    q, k, v = (_split_heads(x, op.head_size) for x in (values[op.q] * op.scale, values[op.k], values[op.v]))
    chunks = context.get_span_chunks(op, values[op.spans], k.shape[0])
    return compute_attention(context.xp, q, k.swapaxes(0, 1), v.swapaxes(0, 1), chunks)


@compute.register
def _evaluate_delta_rule(op: DeltaRule, values: Values, context: Context) -> Array:
    return context.run_delta_rule(op, values[op.x], values[op.time_step], values[op.beta_logit])


@compute.register
def _evaluate_activate(op: Activate, values: Values, context: Context) -> Array:
    y = _apply_activation(context.xp, op, values[op.x])
    return y if op.factor is None else y * values[op.factor]


@compute.register
def _evaluate_add(op: Add, values: Values, context: Context) -> Array:
    return values[op.x] + values[op.y]


def _split_heads(x: Array, head_size: int) -> Array:
    return x.reshape(x.shape[0], x.shape[1] // head_size, head_size)


def _apply_activation(xp: Arrays, op: Activate, x: Array) -> Array:
    match op.function:
        case "sigmoid":
            return xp.sigmoid(x)
        case "silu":
            return xp.silu(x)
        case "gelu":
            return xp.gelu(x)
        case "gelu_tanh":
            return xp.gelu_tanh(x)
        case "quick_gelu":
            return x * xp.sigmoid(1.702 * x)


def compute_attention(
    xp: Arrays, q: Array, k: Array, v: Array, chunks: Iterable[QueryChunk], soft_cap: float | None = None
) -> Array:
    """`q` has shape (queries, heads, head size) and is already scaled. `k` and `v` are (KV heads, keys, head size)."""
    _, head_count, head_size = q.shape
    kv_head_count = k.shape[0]
    outputs = []
    for queries, keys, mask in chunks:
        query_count = queries.stop - queries.start
        # The queries of all heads that share a KV head form one matrix.
        scores = q[queries].swapaxes(0, 1).reshape(kv_head_count, -1, head_size) @ k[:, keys].swapaxes(1, 2)
        if soft_cap:
            scores = xp.tanh(scores / soft_cap) * soft_cap
        if mask is not None:
            head_scores = scores.reshape(head_count, query_count, -1)
            masked_scores = head_scores[..., -mask.shape[1] :]
            masked_scores += mask
            scores = head_scores.reshape(scores.shape)
        output = xp.softmax(scores) @ v[:, keys]
        outputs.append(output.reshape(head_count, query_count, head_size).swapaxes(0, 1))
    return xp.concat(outputs).reshape(-1, head_count * head_size)


def split_causal_queries(
    xp: Arrays, positions: NDArray[Any], window: int | None, head_count: int
) -> Iterator[QueryChunk]:
    """Each query attends to the keys up to its own position, and to at most `window` of them."""
    starts = np.maximum(positions + 1 - window, 0) if window else np.zeros_like(positions)
    return _split_queries(xp, starts, positions + 1, head_count)


def split_span_queries(xp: Arrays, spans: Floats, token_count: int, head_count: int) -> Iterator[QueryChunk]:
    """Each query attends to its span, clamped to a non-empty range within `token_count`."""
    starts, stops = np.ceil(np.nan_to_num(spans)).clip(0, token_count).astype(np.int64).T
    starts = np.minimum(starts, token_count - 1)
    return _split_queries(xp, starts, np.maximum(stops, starts + 1), head_count)


def _split_queries(xp: Arrays, starts: NDArray[Any], stops: NDArray[Any], head_count: int) -> Iterator[QueryChunk]:
    """Query i attends to keys `starts[i]:stops[i]`. Chunking bounds the memory for the scores of a large image."""
    chunk_size = min(max(xp.score_values // (head_count * int((stops - starts).max())), 1), _MAX_CHUNK_QUERIES)
    for first_query in range(0, len(starts), chunk_size):
        queries = slice(first_query, min(first_query + chunk_size, len(starts)))
        low, high = starts[queries, None], stops[queries, None]
        masked_keys = np.arange(high.min() if low.min() == low.max() else low.min(), high.max())
        is_visible = (masked_keys >= low) & (masked_keys < high)
        mask = xp.upload(np.where(is_visible, 0, -np.inf)) if len(masked_keys) else None
        yield QueryChunk(queries, slice(int(low.min()), int(high.max())), mask)


def get_state_shapes(op: DeltaRule) -> list[tuple[int, ...]]:
    head_count = op.time_step.width
    return [(len(op.conv_weights) - 1, op.x.width), (head_count, op.key_size, op.width // head_count)]


def create_state(xp: Arrays, op: DeltaRule) -> State:
    conv_state, matrices = map(xp.zeros, get_state_shapes(op))
    return conv_state, matrices


def compute_delta_rule(
    context: Context, op: DeltaRule, x: Array, time_step: Array, beta_logit: Array, state: State
) -> tuple[Array, State]:
    """Returns the outputs for consecutive tokens of one sequence, and the state after them."""
    xp = context.xp
    conv_state, matrices = state
    token_count, head_count = time_step.shape
    key_width = (op.x.width - op.width) // 2
    padded = xp.concat([conv_state, x])
    conv_weights = context.get_constant(op.conv_weights)
    terms = (padded[tap : tap + token_count] * conv_weights[tap] for tap in range(1, len(op.conv_weights)))
    x = xp.silu(sum(terms, padded[:token_count] * conv_weights[0]))

    def normalize_heads(part: Array) -> Array:
        part = _split_heads(part, op.key_size)
        part = part / xp.sqrt((part * part).sum(-1, keepdims=True) + 1e-6)
        repeat_count = head_count * op.key_size // key_width
        return xp.concat([part] * repeat_count, -1).reshape(token_count, head_count, op.key_size)

    q = normalize_heads(x[:, :key_width]) / op.key_size**0.5
    k = normalize_heads(x[:, key_width : 2 * key_width])
    v = _split_heads(x[:, 2 * key_width :], op.width // head_count)
    log_decay = -context.get_constant(op.decay_rates) * xp.softplus(time_step)
    beta = xp.sigmoid(beta_logit)
    operands = [operand.swapaxes(0, 1) for operand in (q, k, v, log_decay[..., None], beta[..., None])]
    outputs = []
    for start in range(0, token_count, xp.recurrent_rows):
        chunk = [operand[:, start : start + xp.recurrent_rows] for operand in operands]
        update_state = _apply_token if chunk[0].shape[1] == 1 else _apply_chunk
        y, matrices = update_state(xp, matrices, *chunk)
        outputs.append(y.swapaxes(0, 1))
    return xp.concat(outputs).reshape(token_count, op.width), (padded[token_count:], matrices)


def _apply_token(xp: Arrays, matrices: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> State:
    """Applies the delta rule to one token. Each operand has shape (heads, 1, size)."""
    matrices = matrices * xp.exp(log_decay)
    update = beta * (v - k @ matrices)
    matrices += k.swapaxes(1, 2) * update
    return q @ matrices, matrices


def _apply_chunk(xp: Arrays, matrices: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> State:
    """Equivalent to `_apply_token` for several tokens, using matmuls. The NumPy reference does not use it."""
    lower, strict_lower, level_masks = xp.triangles(q.shape[1])
    # The decay at token i of the initial state, and of token j's update. The terms have one sign, so none cancel.
    state_decay = xp.exp(lower @ log_decay)
    update_decay = xp.exp(lower @ (log_decay * strict_lower)) * lower
    # Each update depends on the earlier ones: (1 + coupling) @ updates = beta * (v - state_decay * k @ matrices).
    coupling = beta * update_decay * (k @ k.swapaxes(1, 2))
    inverse = lower - strict_lower
    for level_mask in level_masks:  # each level doubles the size of the inverted diagonal blocks
        inverse = inverse - inverse @ (coupling * level_mask) @ inverse
    updates = inverse @ (beta * (v - state_decay * (k @ matrices)))
    y = state_decay * (q @ matrices) + (update_decay * (q @ k.swapaxes(1, 2))) @ updates
    return y, state_decay[:, -1:] * matrices + (k.swapaxes(1, 2) * update_decay[:, -1:]) @ updates
