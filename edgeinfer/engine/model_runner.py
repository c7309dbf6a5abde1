"""Runs a loaded decoder: converts scheduled sequences to an executor batch, and executes it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from edgeinfer.backends import Device, Executor
from edgeinfer.backends.base import Batch, BatchOutput, KVCacheDtype
from edgeinfer.common.errors import NumericError
from edgeinfer.common.interrupts import allow_signals
from edgeinfer.engine.input_history import EmbeddingTable
from edgeinfer.engine.kv_cache import KVCacheManager
from edgeinfer.engine.lifetime import Lifetime
from edgeinfer.engine.memory_budget import MemoryAccount
from edgeinfer.engine.sequence import Sequence
from edgeinfer.ir.program import Floats
from edgeinfer.models import Decoder
from edgeinfer.weights import Weights


class ScheduledSequence(NamedTuple):
    """A sequence's next `token_count` pending tokens. The last `output_count` of them produce outputs."""

    sequence: Sequence
    token_count: int
    output_count: int


class ModelRunner:
    """Owns a decoder's uploaded weights, executor and KV cache. Callers hold the runtime's lock."""

    def __init__(
        self,
        decoder: Decoder,
        weights: Weights,
        device: Device,
        kv_cache_dtype: KVCacheDtype,
        memory: MemoryAccount,
        prefix_cache_bytes: int,
        lifetime: Lifetime,
    ) -> None:
        self._decoder = decoder
        self._device = device
        self._memory = memory
        self.embedding_table = EmbeddingTable(weights, lifetime)
        self.weights = weights
        self.max_batch_tokens = device.max_batch_tokens
        self.executor: Executor = device.create_executor(
            decoder.program, weights.device_weights, self.max_batch_tokens, kv_cache_dtype
        )
        self.kv_cache = KVCacheManager(
            self.executor, decoder.program.cache_groups, memory, prefix_cache_bytes, self.max_batch_tokens
        )

    def create_sequence(self) -> Sequence:
        return Sequence(self._decoder, self.embedding_table, self.kv_cache, self._memory)

    def execute_batch(self, batch: list[ScheduledSequence], top_k: int) -> BatchOutput:
        """Computes tokens whose slots are allocated. Outputs are in the order of `batch`.

        If `top_k` is not 0, only that many of each token's largest logits are exact.
        """
        try:
            with allow_signals():
                output = self.executor.run(self._build_batch(batch, top_k))
        except BaseException:
            for scheduled in batch:
                self.kv_cache.recover_from_failed_step(scheduled.sequence.cache_state)
            raise
        for scheduled in batch:
            scheduled.sequence.cache_state.computed_token_count += scheduled.token_count
        self._decoder.apply_logit_cap(output.outputs["logits"])
        return output

    def create_numeric_error(self, position: int) -> NumericError:
        return NumericError(
            f"the {self._device.name} backend ({self._device.identity}, {self.weights.precision}) computed NaN or "
            f"infinity at or before position {position}",
            hint="run `edgeinfer verify`, which names the layer and checks the scale of the embeddings",
        )

    def close(self) -> None:
        """Frees the weights and the cache's storage, though requests and sessions may still refer to the runner."""
        self.kv_cache.close()
        self._memory.release(self._memory.used_bytes)
        self.embedding_table.close()
        del self.weights, self.executor

    def _build_batch(self, batch: list[ScheduledSequence], top_k: int) -> Batch:
        # The executor computes outputs for the last tokens of a batch, so those that need none come first.
        leading_runs: list[tuple[int, range]] = []
        output_runs: list[tuple[int, range]] = []
        for sequence_index, (sequence, token_count, output_count) in enumerate(batch):
            start = sequence.computed_token_count
            stop = start + token_count
            split = stop - output_count if len(batch) > 1 else start
            leading_runs.append((sequence_index, range(start, split)))
            output_runs.append((sequence_index, range(split, stop)))

        input_parts: list[dict[str, Floats]] = []
        sequence_indices: list[int] = []
        positions: list[int] = []
        for sequence_index, run in leading_runs + output_runs:
            if run:
                input_parts += batch[sequence_index].sequence.iterate_inputs(run.start, run.stop)
                sequence_indices += [sequence_index] * len(run)
                positions += run

        inputs = input_parts[0]
        if len(input_parts) > 1:
            inputs = {name: np.concatenate([part[name] for part in input_parts]) for name in inputs}
        return Batch(
            inputs=inputs,
            sequence_indices=np.array(sequence_indices, np.int32),
            positions=np.array(positions, np.int32),
            block_tables=self.kv_cache.build_block_tables([scheduled.sequence.cache_state for scheduled in batch]),
            output_count=sum(scheduled.output_count for scheduled in batch),
            top_k=top_k,
        )
