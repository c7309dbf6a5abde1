"""The forward task: the program's outputs for the last tokens of a sequence, without sampling."""

from collections.abc import Mapping
from contextlib import nullcontext

import numpy as np

from edgeinfer.common.hardware import guard_allocation
from edgeinfer.engine.kv_cache import KVCacheManager
from edgeinfer.engine.request import DecoderRequest
from edgeinfer.engine.sequence import Sequence
from edgeinfer.ir.program import Floats, Program

_MAX_UNCHECKED_OUTPUTS = 64  # for so few, querying free memory would take longer than the step


class ForwardRequest(DecoderRequest):
    """Computes the pending tokens of the caller's sequence. `outputs` receives those of the last `output_count`."""

    def __init__(
        self, sequence: Sequence, kv_cache: KVCacheManager, program: Program, output_count: int, top_k: int
    ) -> None:
        super().__init__(sequence, kv_cache)
        self._first_output_position = len(sequence) - output_count
        self._top_k = top_k
        byte_count = 4 * output_count * sum(op.width for op in program.outputs.values())
        guard = guard_allocation(f"the logits of {output_count} tokens", byte_count, "use fewer tokens, or generate")
        with guard if output_count > _MAX_UNCHECKED_OUTPUTS else nullcontext():
            self.outputs = {
                name: np.empty((output_count, op.width), np.float32) for name, op in program.outputs.items()
            }

    @property
    def first_output_position(self) -> int:
        return self._first_output_position

    @property
    def top_k(self) -> int:
        return self._top_k

    def match_prefix(self) -> None:
        self.sequence.cache_state.prompt_length = len(self.sequence)
        super().match_prefix()
        if not self.sequence.pending_token_count:  # no outputs are needed, and all tokens were cached
            self.finish()

    def process_outputs(self, outputs: Mapping[str, Floats]) -> None:
        stop = self.sequence.computed_token_count - self._first_output_position
        for name, values in outputs.items():
            if len(values):
                self.outputs[name][stop - len(values) : stop] = values
        self._kv_cache.cache_blocks(self.sequence.cache_state)
        if not self.sequence.pending_token_count:
            self.finish()
