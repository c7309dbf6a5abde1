"""The interface between the engine and the back ends."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from edgeinfer import _core
from edgeinfer._core import Matrix
from edgeinfer.common.errors import UnsupportedError
from edgeinfer.ir.program import CacheKind, Floats, Op, Program, Weight

PAGE_SIZE = _core.PAGE_SIZE  # positions in one KV cache page
NO_BLOCK = -1

Indices = NDArray[np.int32]
Matrices = Mapping[Weight, Matrix]  # in host memory
DeviceWeights = Mapping[Weight, Any]  # in the representation that the device's executors use
# With an integer dtype, the CPU also quantizes the uncached keys and values of `SpanAttention`. Only the CPU and the
# NPU support "int8". PyTorch always uses float32.
KVCacheDtype = Literal["float32", "int16", "int8"]


class Batch(NamedTuple):
    """One forward pass over tokens from any number of sequences.

    A token's result depends neither on the other sequences in its batch nor on how its sequence is split into batches.
    """

    inputs: Mapping[str, Floats]  # by the names of `Program.inputs`, (token_count, width) each
    sequence_indices: Indices  # (token_count,); each selects a row of every block table
    positions: Indices  # (token_count,)
    # One (sequence_count, columns) table per entry of `Program.cache_groups`. Column c is the page of the PAGE_SIZE
    # positions from c * PAGE_SIZE. A recurrent group has one column, the state. NO_BLOCK pads a row, and replaces pages
    # that lie wholly before the window of every token of the sequence in this batch.
    block_tables: Sequence[Indices]
    output_count: int  # outputs are computed for the last `output_count` tokens
    top_k: int = 0  # if nonzero, only the `top_k` largest logits of each token have to be exact


class BatchOutput(NamedTuple):
    outputs: dict[str, Floats]  # by the names of `Program.outputs`, (output_count, width) each
    is_finite: bool


class Executor(Protocol):
    """Runs batches of one program. It stores the cache blocks, and the caller assigns them to sequences.

    A block is a KV page or a recurrent state, and `group` is an index into `Program.cache_groups`.
    """

    @property
    def device(self) -> str:
        """The device that ran the last batch's matmuls, named as for `load`."""

    def run(self, batch: Batch, /) -> BatchOutput:
        """Raises ValueError, and changes no block, if `batch` is invalid or would access an unreserved block."""

    def get_block_bytes(self, group: int, /) -> int: ...

    def reserve_blocks(self, group: int, count: int, /) -> None:
        """Makes blocks 0 to `count` - 1 exist. Existing blocks keep their contents."""

    def read_block(self, group: int, block_id: int, /) -> NDArray[np.uint8]:
        """Returns a copy of the block in the executor's own layout."""

    def write_block(self, group: int, block_id: int, data: NDArray[np.uint8], position: int, /) -> None:
        """Restores `data` from `read_block`. A recurrent state then expects `position` next; a page ignores it."""

    def copy_block(self, group: int, source_id: int, target_id: int, position: int, /) -> None:
        """Equivalent to `read_block` of `source_id` followed by `write_block` of `target_id`."""


class Device(Protocol):
    @property
    def name(self) -> str:
        """The name that `load` accepts."""

    @property
    def identity(self) -> str:
        """Equal for two devices only if their executors use the same cache layout and rounding."""

    @property
    def max_batch_tokens(self) -> int:
        """The largest token count that a decoder batch should have."""

    def supports(self, op: Op) -> bool:
        """Returns whether the device's executors have a kernel for `op`."""

    def upload_weights(self, weights: Sequence[Weight], precision: str, load: Callable[[], Matrices]) -> DeviceWeights:
        """Copies `weights` to the device. `load` creates the host matrices, which are freed when unreferenced."""

    def create_executor(
        self, program: Program, weights: DeviceWeights, max_batch_tokens: int, kv_cache_dtype: KVCacheDtype
    ) -> Executor: ...

    def get_free_bytes(self) -> int:
        """Returns the memory that is available for the cache."""

    def close(self) -> None: ...


def require_support(device: Device, program: Program) -> None:
    """Raises UnsupportedError for the first op of `program` that `device` has no kernel for."""
    for op in program.ops:
        if not device.supports(op):
            raise UnsupportedError(
                f"device {device.name!r} has no kernel for the {type(op).__name__} op at {op.label}",
                hint="use another device",
            )


def select_kv_cache_dtype(precision: str) -> KVCacheDtype:
    """Returns the KV cache dtype for weights of `precision` that every device supports."""
    return "float32" if precision == "float" else "int16"


def reserve_sequence(executor: Executor, program: Program, token_count: int) -> list[Indices]:
    """Reserves the first blocks of each cache group for a single sequence, and returns its block tables."""
    block_tables = []
    for group, spec in enumerate(program.cache_groups):
        block_count = 1 if spec.kind is CacheKind.RECURRENT else -(-token_count // PAGE_SIZE)
        executor.reserve_blocks(group, block_count)
        block_tables.append(np.arange(block_count, dtype=np.int32).reshape(1, block_count))
    return block_tables


def run_once(
    device: Device,
    program: Program,
    weights: DeviceWeights,
    inputs: Mapping[str, Floats],
    kv_cache_dtype: KVCacheDtype,
    output_count: int | None = None,
) -> dict[str, Floats]:
    """Runs one sequence from position 0 as a single batch on a temporary executor, and returns the outputs."""
    token_count = len(next(iter(inputs.values())))
    executor = device.create_executor(program, weights, token_count, kv_cache_dtype)
    block_tables = reserve_sequence(executor, program, token_count)
    positions = np.arange(token_count, dtype=np.int32)
    batch = Batch(inputs, np.zeros_like(positions), positions, block_tables, output_count or token_count)
    return executor.run(batch).outputs
