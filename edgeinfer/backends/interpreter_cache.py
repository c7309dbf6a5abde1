"""The interpreter's float32 storage for the blocks of one cache group."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from edgeinfer.backends.base import PAGE_SIZE
from edgeinfer.ir import reference
from edgeinfer.ir.arrays import Array, Arrays
from edgeinfer.ir.program import Attention, DeltaRule, Op

_FLOAT_BYTES = 4


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


class BlockStorage(ABC):
    def __init__(self, xp: Arrays, block_floats: int) -> None:
        self._xp = xp
        self.block_bytes = _FLOAT_BYTES * block_floats
        self._block_count = 0

    @abstractmethod
    def reserve_blocks(self, count: int) -> None: ...

    @abstractmethod
    def check_table_row(self, block_ids: Sequence[int], positions: range) -> None:
        """Raises ValueError unless every block that the tokens at `positions` access is reserved."""

    @abstractmethod
    def _get_views(self, block_id: int) -> list[Array]:
        """Returns writable views that together make up the block."""

    def read_block(self, block_id: int) -> NDArray[np.uint8]:
        self._check_block(block_id)
        flat = [view.reshape(-1) for view in self._get_views(block_id)]
        return self._xp.download(self._xp.concat(flat)).view(np.uint8)

    def write_block(self, block_id: int, data: NDArray[np.uint8], position: int) -> None:
        self._check_block(block_id)
        require(data.shape == (self.block_bytes,), f"data has shape {data.shape}, expected ({self.block_bytes},)")
        flat = self._xp.upload(np.ascontiguousarray(data).view(np.float32))
        start = 0
        for view in self._get_views(block_id):
            stop = start + math.prod(view.shape)
            view[...] = flat[start:stop].reshape(view.shape)
            start = stop

    def _check_block(self, block_id: int) -> None:
        require(0 <= block_id < self._block_count, f"block_id={block_id} is not reserved")


class PageStorage(BlockStorage):
    def __init__(self, xp: Arrays, ops: Sequence[Op], window: int | None) -> None:
        attentions = cast("Sequence[Attention]", ops)
        super().__init__(xp, sum(2 * PAGE_SIZE * op.k.width for op in attentions))
        self._window = window
        self._capacity = 0  # the number of pages that every array holds
        # Keys and values, each of shape (KV heads, capacity * PAGE_SIZE, head size).
        self.arrays = {op: [xp.zeros((op.k.width // op.head_size, 0, op.head_size)) for _ in "kv"] for op in attentions}

    def reserve_blocks(self, count: int) -> None:
        if count > self._capacity:
            try:  # resizing copies the cache, so over-allocate if memory allows
                self._resize_arrays(max(count, self._capacity + self._capacity // 8))
            except (MemoryError, RuntimeError) as error:
                if not self._xp.is_out_of_memory(error):
                    raise
            if count > self._capacity:
                self._resize_arrays(count)
        self._block_count = max(self._block_count, count)

    def check_table_row(self, block_ids: Sequence[int], positions: range) -> None:
        last_column = positions[-1] // PAGE_SIZE
        require(last_column < len(block_ids), f"position={positions[-1]} is beyond the block table")
        first_key = max(positions.start + 1 - self._window, 0) if self._window else 0
        accessed_ids = block_ids[first_key // PAGE_SIZE : last_column + 1]
        self._check_block(min(accessed_ids))
        self._check_block(max(accessed_ids))

    def _get_views(self, block_id: int) -> list[Array]:
        slots = slice(block_id * PAGE_SIZE, (block_id + 1) * PAGE_SIZE)
        return [array[:, slots] for pair in self.arrays.values() for array in pair]

    def _resize_arrays(self, capacity: int) -> None:
        """Reallocates one array at a time, so that the whole cache never exists twice."""
        used_slots = self._block_count * PAGE_SIZE
        self._capacity = self._block_count  # the only guaranteed size if an allocation fails
        for pair in self.arrays.values():
            for index, old in enumerate(pair):
                new = self._xp.zeros((old.shape[0], capacity * PAGE_SIZE, old.shape[2]))
                if used_slots:
                    new[:, :used_slots] = old[:, :used_slots]
                pair[index] = new
        self._capacity = capacity


class StateStorage(BlockStorage):
    """A recurrent state cannot rewind: it accepts only its next position, or position 0, which resets it."""

    def __init__(self, xp: Arrays, ops: Sequence[Op]) -> None:
        self._ops = cast("Sequence[DeltaRule]", ops)
        super().__init__(xp, sum(math.prod(shape) for op in self._ops for shape in reference.get_state_shapes(op)))
        self.states: list[dict[DeltaRule, reference.State]] = []
        self._next_positions: dict[int, int] = {}  # by block id; 0 if absent

    def reserve_blocks(self, count: int) -> None:
        while len(self.states) < count:
            self.states.append({op: reference.create_state(self._xp, op) for op in self._ops})
        self._block_count = len(self.states)

    def check_table_row(self, block_ids: Sequence[int], positions: range) -> None:
        require(len(block_ids) == 1, "the block table of a recurrent group needs exactly one column")
        self._check_block(block_ids[0])

    def write_block(self, block_id: int, data: NDArray[np.uint8], position: int) -> None:
        super().write_block(block_id, data, position)
        self._next_positions[block_id] = position

    def begin_batch(self, runs: Iterable[tuple[int, range]]) -> dict[int, int]:
        """Validates each (block id, positions) and returns the argument for `finish_batch`.

        Until that call the states accept only position 0, because an interrupted batch leaves them inconsistent.
        """
        next_positions: dict[int, int] = {}
        for block_id, positions in runs:
            if block_id in next_positions:
                is_valid = positions.start == next_positions[block_id]
            else:
                is_valid = positions.start in (0, self._next_positions.get(block_id))
            require(is_valid, f"recurrent state {block_id} cannot rewind or skip ahead to position={positions.start}")
            next_positions[block_id] = positions.stop
        self._next_positions.update(dict.fromkeys(next_positions, 0))
        return next_positions

    def finish_batch(self, next_positions: dict[int, int]) -> None:
        self._next_positions.update(next_positions)

    def _get_views(self, block_id: int) -> list[Array]:
        return [array for state in self.states[block_id].values() for array in state]
