"""An executor that stores the cache blocks and delegates all arithmetic to `edgeinfer.ir.reference`.

Everything that depends on positions, block tables or spans is resolved to slices on the host. The device therefore
needs no integer or boolean arrays, and the host does not wait for it before the end of the batch.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeinfer.backends.base import PAGE_SIZE, Batch, BatchOutput
from edgeinfer.backends.interpreter_cache import BlockStorage, PageStorage, StateStorage, require
from edgeinfer.ir import reference
from edgeinfer.ir.arrays import Array, Arrays
from edgeinfer.ir.program import Attention, CacheKind, DeltaRule, Floats, Op, Program, SpanAttention, Weight
from edgeinfer.ir.reference import QueryChunk

Matmuls = Mapping[Weight, Callable[[Array], Array]]  # each computes x @ weight.T


class Interpreter:
    """Implements `edgeinfer.backends.base.Executor` with a float32 cache."""

    def __init__(self, device: str, xp: Arrays, program: Program, matmuls: Matmuls, max_batch_tokens: int) -> None:
        self.device = device
        self.xp = xp
        self.matmuls = matmuls
        self._program = program
        self._max_batch_tokens = max_batch_tokens
        vectors = (field for op in program.ops for field in vars(op).values() if isinstance(field, np.ndarray))
        self.constants = {id(vector): xp.upload(vector) for vector in vectors}

        self.group_of = {op: program.cache_groups.index(op.cache_spec) for op in program.ops if op.cache_spec}
        self.storages: list[BlockStorage] = []
        for group, spec in enumerate(program.cache_groups):
            ops = [op for op, op_group in self.group_of.items() if op_group == group]
            is_recurrent = spec.kind is CacheKind.RECURRENT
            self.storages.append(StateStorage(xp, ops) if is_recurrent else PageStorage(xp, ops, spec.window))

        self._all_token_values = _find_all_token_values(program)
        outputs = set(program.outputs.values())
        last_reader = {value: op for op in program.ops for value in op.operands if value not in outputs}
        self._dead_after = {op: {value for value in op.operands if last_reader.get(value) is op} for op in program.ops}

    def run(self, batch: Batch, /) -> BatchOutput:
        inputs = self._program.bind_inputs(batch.inputs)
        self._check_batch(batch)
        runs = self._split_into_runs(batch)
        state_updates = [
            (storage, storage.begin_batch((run.block_ids[group][0], run.positions) for run in runs))
            for group, storage in enumerate(self.storages)
            if isinstance(storage, StateStorage)
        ]
        values = self._compute_values(_BatchContext(self, runs, inputs), inputs, batch.output_count)
        for storage, next_positions in state_updates:
            storage.finish_batch(next_positions)

        count = batch.output_count
        outputs = {
            name: self.xp.download(values[op][-count:]) if count else np.empty((0, op.width), np.float32)
            for name, op in self._program.outputs.items()
        }
        return BatchOutput(outputs, all(np.isfinite(output).all() for output in outputs.values()))

    def get_block_bytes(self, group: int, /) -> int:
        return self._get_storage(group).block_bytes

    def reserve_blocks(self, group: int, count: int, /) -> None:
        require(count >= 0, f"count={count} is negative")
        self._get_storage(group).reserve_blocks(count)

    def read_block(self, group: int, block_id: int, /) -> NDArray[np.uint8]:
        return self._get_storage(group).read_block(block_id)

    def write_block(self, group: int, block_id: int, data: NDArray[np.uint8], position: int, /) -> None:
        self._get_storage(group).write_block(block_id, data, position)

    def copy_block(self, group: int, source_id: int, target_id: int, position: int, /) -> None:
        self.write_block(group, target_id, self.read_block(group, source_id), position)

    def _get_storage(self, group: int) -> BlockStorage:
        require(0 <= group < len(self.storages), f"group={group} is not one of the {len(self.storages)} cache groups")
        return self.storages[group]

    def _check_batch(self, batch: Batch) -> None:
        count = len(batch.positions)
        limit = self._max_batch_tokens
        require(1 <= count <= limit, f"token_count={count} is outside [1, max_batch_tokens={limit}]")
        require(
            0 <= batch.output_count <= count, f"output_count={batch.output_count} is outside [0, token_count={count}]"
        )
        require(batch.top_k >= 0, f"top_k={batch.top_k} is negative")
        require(len(batch.sequence_indices) == count, "sequence_indices and positions differ in length")
        require(len(batch.block_tables) == len(self.storages), "block_tables needs one table per cache group")
        for name, value in self._program.inputs.items():
            shape = (count, value.width)
            require(batch.inputs[name].shape == shape, f"input {name!r} does not have shape {shape}")

    def _split_into_runs(self, batch: Batch) -> list["_TokenRun"]:
        is_boundary = (np.diff(batch.sequence_indices) != 0) | (np.diff(batch.positions) != 1)
        runs = []
        for start, stop in pairwise([0, *(np.flatnonzero(is_boundary) + 1).tolist(), len(batch.positions)]):
            sequence_index = int(batch.sequence_indices[start])
            first_position = int(batch.positions[start])
            require(first_position >= 0, f"position={first_position} is out of range")
            positions = range(first_position, first_position + stop - start)
            block_ids = []
            for storage, table in zip(self.storages, batch.block_tables, strict=True):
                require(0 <= sequence_index < len(table), f"sequence_index={sequence_index} is not in the block table")
                block_ids.append(table[sequence_index].tolist())
                storage.check_table_row(block_ids[-1], positions)
            runs.append(_TokenRun(slice(start, stop), positions, block_ids))
        return runs

    def _compute_values(
        self, context: "_BatchContext", inputs: Mapping[Op, Floats], output_count: int
    ) -> dict[Op, Array]:
        """Computes a value for all tokens if other tokens depend on it, and otherwise for the last `output_count`."""
        values = {value: self.xp.upload(array) for value, array in inputs.items()}
        for op, dead_values in self._dead_after.items():
            if output_count == context.token_count or op in self._all_token_values:
                values[op] = reference.compute(op, values, context)
            elif output_count or op in self.group_of:  # an op writes its cache even if it has no outputs
                operands = {value: values[value] for value in op.context_operands}
                for value in op.tokenwise_operands:
                    operands[value] = values[value][-output_count:] if output_count else self.xp.zeros((0, value.width))
                values[op] = reference.compute(op, operands, context)
            for value in dead_values:
                values.pop(value, None)
        return values


class _TokenRun(NamedTuple):
    """Consecutive tokens of a batch that are consecutive positions of one sequence."""

    tokens: slice
    positions: range
    block_ids: list[list[int]]  # the sequence's row of each group's block table

    def find_slots(self, group: int, start: int) -> list[slice]:
        """Returns the cache slots of the positions from `start` to the end of the run, with adjacent pages merged."""
        slots: list[slice] = []
        for column in range(start // PAGE_SIZE, self.positions[-1] // PAGE_SIZE + 1):
            page_start = column * PAGE_SIZE
            offset = self.block_ids[group][column] * PAGE_SIZE - page_start
            first = offset + max(start, page_start)
            if slots and slots[-1].stop == first:
                first = slots.pop().start
            slots.append(slice(first, offset + min(self.positions.stop, page_start + PAGE_SIZE)))
        return slots


class _AttentionPlan(NamedTuple):
    """Queries of one sequence, the cache slots of the keys that they attend to, and their masks."""

    queries: slice
    slots: list[slice]
    chunks: list[QueryChunk]


class _BatchContext(reference.Context):
    """Caches slot mappings and masks, so that layers with the same shapes compute them once per batch."""

    def __init__(self, executor: Interpreter, runs: list[_TokenRun], inputs: Mapping[Op, Floats]) -> None:
        super().__init__(executor.xp)
        self._executor = executor
        self._runs = runs
        self._inputs = inputs
        self.token_count = runs[-1].tokens.stop
        self._slot_mappings: dict[int, list[tuple[slice, slice]]] = {}
        self._attention_plans: dict[tuple[int, int, int | None, int], list[_AttentionPlan]] = {}
        self._span_chunks: dict[tuple[Op, int, int], list[QueryChunk]] = {}

    def get_constant(self, values: Floats) -> Array:
        return self._executor.constants[id(values)]

    def apply_weight(self, x: Array, weight: Weight) -> Array:
        return self._executor.matmuls[weight](x)

    def run_attention(self, op: Attention, q: Array, k: Array, v: Array) -> Array:
        xp = self.xp
        group = self._executor.group_of[op]
        storage = self._executor.storages[group]
        assert isinstance(storage, PageStorage)
        keys, values = storage.arrays[op]
        if group not in self._slot_mappings:
            self._slot_mappings[group] = list(self._map_tokens_to_slots(group))
        # All writes come first, because a sequence may read a page that another one fills in this batch.
        for tokens, slots in self._slot_mappings[group]:
            keys[:, slots] = k[tokens].swapaxes(0, 1)
            values[:, slots] = v[tokens].swapaxes(0, 1)

        plan_key = (group, q.shape[0], op.window, q.shape[1])
        if plan_key not in self._attention_plans:
            self._attention_plans[plan_key] = list(self._plan_attention(*plan_key))
        outputs = []
        for plan in self._attention_plans[plan_key]:
            k, v = (xp.concat([array[:, slots] for slots in plan.slots], 1) for array in (keys, values))
            outputs.append(reference.compute_attention(xp, q[plan.queries], k, v, plan.chunks, op.soft_cap))
        return xp.concat(outputs) if outputs else q.reshape(0, op.width)

    def get_span_chunks(self, op: SpanAttention, spans: Array, token_count: int) -> Iterable[QueryChunk]:
        key = (op.spans, spans.shape[0], op.width // op.head_size)
        if key not in self._span_chunks:
            host_spans = self._inputs[op.spans][-spans.shape[0] :]
            self._span_chunks[key] = list(super().get_span_chunks(op, host_spans, token_count))
        return self._span_chunks[key]

    def run_delta_rule(self, op: DeltaRule, x: Array, time_step: Array, beta_logit: Array) -> Array:
        group = self._executor.group_of[op]
        storage = self._executor.storages[group]
        assert isinstance(storage, StateStorage)
        outputs = []
        for tokens, positions, block_ids in self._runs:
            states = storage.states[block_ids[group][0]]
            initial = states[op] if positions.start else reference.create_state(self.xp, op)
            y, final = reference.compute_delta_rule(self, op, x[tokens], time_step[tokens], beta_logit[tokens], initial)
            conv_state = states[op][0]
            conv_state[...] = final[0]  # a copy, because the view would keep the whole batch alive
            states[op] = conv_state, final[1]
            outputs.append(y)
        return self.xp.concat(outputs)

    def _map_tokens_to_slots(self, group: int) -> Iterator[tuple[slice, slice]]:
        start = 0
        for run in self._runs:
            for slots in run.find_slots(group, run.positions.start):
                stop = start + slots.stop - slots.start
                yield slice(start, stop), slots
                start = stop

    def _plan_attention(
        self, group: int, query_count: int, window: int | None, head_count: int
    ) -> Iterator[_AttentionPlan]:
        """Plans the attention of the last `query_count` tokens of the batch."""
        skipped_count = self.token_count - query_count
        for run in self._runs:
            positions = run.positions[max(skipped_count - run.tokens.start, 0) :]
            if positions:
                first_key = max(positions.start + 1 - window, 0) if window else 0
                chunks = reference.split_causal_queries(self.xp, np.array(positions) - first_key, window, head_count)
                stop = run.tokens.stop - skipped_count
                yield _AttentionPlan(slice(stop - len(positions), stop), run.find_slots(group, first_key), list(chunks))


def _find_all_token_values(program: Program) -> set[Op]:
    """Returns the values that are computed for every token, whatever the batch's `output_count`."""
    values: set[Op] = set()
    for op in reversed(program.ops):
        values.update(op.context_operands)
        is_recurrent = op.cache_spec is not None and op.cache_spec.kind is CacheKind.RECURRENT
        # An operand that is both a context operand and a tokenwise one cannot be passed with two token counts.
        has_aliased_operand = not set(op.context_operands).isdisjoint(op.tokenwise_operands)
        if op in values or is_recurrent or has_aliased_operand:
            values.update([op, *op.operands])
    return values
