"""The generation task: samples tokens until the output processor ends the completion."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Hashable, Mapping

from edgeinfer.common.hardware import get_peak_rss_bytes
from edgeinfer.common.results import Chunk, Stats
from edgeinfer.decoding.output_processor import OutputProcessor
from edgeinfer.embeddings import Embeddings
from edgeinfer.engine.input_history import count_embedding_bytes
from edgeinfer.engine.kv_cache import KVCacheManager
from edgeinfer.engine.request import DecoderRequest, RequestStatus
from edgeinfer.engine.sequence import Sequence
from edgeinfer.engine.speculation import Speculator
from edgeinfer.inputs.prepared import PreparedPrompt
from edgeinfer.ir.program import Floats

_BOOKKEEPING_BYTES_PER_TOKEN = 256  # its id, its prefix hash, and their entries in lists and in the hash index


class GenerationRequest(DecoderRequest):
    """The job that `Model.submit` returns.

    If `owns_sequence`, the sequence is empty until `prompt` is appended at admission, and is freed at the end.
    Otherwise it is a session's: it ends in the prompt already, and keeps the completion.
    """

    def __init__(
        self,
        sequence: Sequence,
        kv_cache: KVCacheManager,
        prompt: PreparedPrompt,
        output_processor: OutputProcessor,
        speculator: Speculator | None,
        *,
        owns_sequence: bool,
        group: Hashable | None = None,
    ) -> None:
        super().__init__(sequence, kv_cache, group)
        self._output_processor = output_processor
        self._speculator = speculator
        self._owns_sequence = owns_sequence
        self._unappended_prompt = prompt if owns_sequence else None
        self.chunks: deque[Chunk] = deque()
        self.max_buffered_chunks = sys.maxsize  # the request pauses while so many have not been taken
        self.prompt_tokens = len(prompt)
        self.prompt_bytes = _BOOKKEEPING_BYTES_PER_TOKEN * len(prompt) + sum(
            count_embedding_bytes(segment) for segment in prompt.segments if isinstance(segment, Embeddings)
        )
        vision_seconds, vision_device = prompt.vision or (0.0, None)
        self._stats = Stats(
            prompt_tokens=len(prompt),
            cached_tokens=0,
            new_tokens=0,
            guessed_tokens=0,
            accepted_tokens=0,
            vision_s=vision_seconds,
            prefill_s=0.0,
            decode_s=0.0,
            sample_s=0.0,
            peak_rss_bytes=0,
            devices={"vision": vision_device} if vision_device else {},
        )

    def take(self) -> list[Chunk]:
        """Returns the chunks that are ready. After the last chunk of a failed request, raises its error."""
        error = self.error  # read first, so that no chunk can arrive between the two reads and be lost
        chunks = [self.chunks.popleft() for _ in range(len(self.chunks))]
        if error and not chunks:
            raise error
        return chunks

    @property
    def has_output(self) -> bool:
        return bool(self.chunks) or self.status is RequestStatus.FINISHED

    @property
    def is_paused(self) -> bool:
        return len(self.chunks) >= self.max_buffered_chunks

    @property
    def pending_token_count(self) -> int:
        return self.sequence.pending_token_count if self._unappended_prompt is None else self.prompt_tokens

    @property
    def first_output_position(self) -> int:
        return len(self.sequence) - self.sequence.draft_token_count - 1

    @property
    def top_k(self) -> int:
        # Each accepted draft token may add a penalized token, which pushes one more candidate into the top k.
        top_k = self._output_processor.sampler.required_top_k
        return top_k + self.sequence.draft_token_count if top_k else 0

    def match_prefix(self) -> None:
        if self._unappended_prompt is not None:
            self.sequence.append_prompt(self._unappended_prompt.segments)
            self._unappended_prompt = None
        self.sequence.cache_state.prompt_length = self.prompt_tokens
        super().match_prefix()
        if "prefill" not in self._stats["devices"]:  # tokens that are found after a preemption do not count
            self._stats["cached_tokens"] = self.sequence.computed_token_count

    def finish_if_expired(self) -> None:
        if self._output_processor.is_expired:
            self._finish_with_chunks([self._output_processor.finish_early()])

    def propose_draft_tokens(self, max_count: int, batch_size: int) -> None:
        sequence, processor = self.sequence, self._output_processor
        # After a rejection a recurrent model recomputes the accepted tokens. More drafts would let those pile up.
        if self._speculator is None or sequence.pending_token_count > 1:
            return
        max_count = min(max_count, processor.max_token_count - processor.new_tokens - 1, sequence.max_draft_token_count)
        if max_count < 1:
            return
        draft_ids = processor.get_forced_tokens()[:max_count] or self._speculator.propose_tokens(max_count, batch_size)
        if draft_ids:
            sequence.append_draft_tokens(draft_ids)

    def record_step(self, seconds: float, device: str) -> None:
        stage = "decode" if self._output_processor.new_tokens else "prefill"
        self._stats[f"{stage}_s"] += seconds
        devices = self._stats["devices"]
        if devices.get(stage, "cpu") == "cpu":  # an accelerator may leave the smaller steps to the CPU
            devices[stage] = device

    def process_outputs(self, outputs: Mapping[str, Floats]) -> None:
        logits = outputs["logits"]
        chunks = self._sample_tokens(logits) if len(logits) else []
        if self.status is RequestStatus.DECODE:
            self._kv_cache.cache_completed_pages(self.sequence.cache_state)
        else:
            self._kv_cache.cache_blocks(self.sequence.cache_state)
        if not chunks:
            return
        self.status = RequestStatus.DECODE
        last_chunk = chunks[-1]
        if last_chunk.finish_reason is None or not self._owns_sequence:
            self.sequence.append_tokens(last_chunk.tokens)
        if last_chunk.finish_reason is None:
            self.chunks += chunks
        else:
            self._finish_with_chunks(chunks)

    def _sample_tokens(self, logits: Floats) -> list[Chunk]:
        """Samples a token from each row of `logits`, for as long as the sampled tokens equal the draft tokens."""
        sequence = self.sequence
        draft_ids = sequence.history.token_ids[len(sequence) - sequence.draft_token_count :]
        chunks: list[Chunk] = []
        for token_logits, draft_id in zip(logits, [*draft_ids, None], strict=True):
            chunk = self._output_processor.step(token_logits)
            chunks.append(chunk)
            [token_id] = chunk.tokens
            if self._speculator:
                self._speculator.accept_token(token_id)
            if token_id != draft_id or chunk.finish_reason:
                break
        if draft_ids:
            accepted_count = len(chunks) - 1
            self._stats["guessed_tokens"] += len(draft_ids)
            self._stats["accepted_tokens"] += accepted_count
            sequence.discard_draft_tokens(accepted_count)
        return chunks

    def _finish_with_chunks(self, chunks: list[Chunk]) -> None:
        processor = self._output_processor
        self._stats.update(
            new_tokens=processor.new_tokens, sample_s=processor.sample_s, peak_rss_bytes=get_peak_rss_bytes()
        )
        chunks[-1].stats = self._stats
        self.chunks += chunks
        self.finish()

    def _release_resources(self) -> None:
        self.sequence.discard_draft_tokens()
        if self._speculator:
            self._speculator.close()
        self._kv_cache.cache_final_blocks(self.sequence.cache_state)
        if self._owns_sequence:
            self.sequence.release()
        # A batch keeps its finished requests, and the processor's arrays are as long as the vocabulary.
        self._unappended_prompt = self._speculator = None
        del self._output_processor
