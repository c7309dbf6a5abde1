"""One model on its device: the entry point of this package."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from collections.abc import Sequence as SequenceOf
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeinfer.backends.base import require_support
from edgeinfer.backends.kv_cache_dtype import resolve_kv_cache_dtype
from edgeinfer.checkpoint import Checkpoint
from edgeinfer.common.errors import InputError
from edgeinfer.common.interrupts import allow_signals
from edgeinfer.common.options import Options, format_value, resolve_options
from edgeinfer.decoding.output_processor import OutputProcessor
from edgeinfer.engine.core import EngineCore
from edgeinfer.engine.encoder_runner import EncoderCacheKey, EncoderRunner
from edgeinfer.engine.kv_cache import KVCacheManager
from edgeinfer.engine.lifetime import Lifetime
from edgeinfer.engine.model_runner import ModelRunner
from edgeinfer.engine.runtime import Runtime
from edgeinfer.engine.sequence import Sequence
from edgeinfer.engine.speculation import DraftModel, DraftProposer, NgramProposer, Speculator
from edgeinfer.engine.tasks.forward import ForwardRequest
from edgeinfer.engine.tasks.generation import GenerationRequest
from edgeinfer.inputs.prepared import PreparedPrompt, VisionTiming
from edgeinfer.ir.program import Floats
from edgeinfer.media.images import RawImage
from edgeinfer.models import Decoder, build_decoder
from edgeinfer.models.info import ModelInfo
from edgeinfer.models.rope import MAX_POSITIONS
from edgeinfer.models.vision.base import Features, ImageLayout
from edgeinfer.weights import PRECISIONS, Weights

DEFAULT_PREFIX_CACHE_MIB = 96


class Engine:
    """Validates the checkpoint and knows its sizes as soon as it is created. `load` reads the weights."""

    runner: ModelRunner  # these two exist after `load`
    core: EngineCore

    def __init__(
        self,
        checkpoint: Checkpoint,
        runtime: Runtime,
        *,
        weights: str | None = None,
        device: str = "cpu",
        context: int | None = None,
        prefix_cache: int | None = None,
        kv_cache: str = "auto",
    ) -> None:
        self.checkpoint = checkpoint
        self.runtime = runtime
        self.precision = choose_precision(weights, checkpoint, device)
        self.decoder = build_decoder(checkpoint)
        self.draft: Engine | None = None  # a smaller model in the same runtime, for speculative decoding
        context_length = _choose_context_length(self.decoder, context)
        self._prefix_cache_bytes = (DEFAULT_PREFIX_CACHE_MIB if prefix_cache is None else prefix_cache) << 20
        self._decoder_weights = Weights(self.decoder, self.precision, runtime.cpu)
        weight_bytes = self._decoder_weights.nbytes + _estimate_encoder_bytes(checkpoint, self.decoder, self.precision)
        self.device = runtime.open_device(device, weight_bytes)
        self.kv_cache_dtype = resolve_kv_cache_dtype(kv_cache, self.precision, self.device, runtime.cpu)
        self._memory = runtime.memory.open_account(self.device.get_free_bytes)
        self._lifetime = Lifetime(checkpoint.directory)
        self.encoder_runner = EncoderRunner(
            checkpoint, runtime, self.device, self.precision, self._memory, self._lifetime
        )
        self.info = ModelInfo.from_checkpoint(
            checkpoint, self.decoder, context_length, self.encoder_runner.get_vision_model
        )
        self._is_retained = True
        runtime.retain()

    @property
    def kv_cache(self) -> KVCacheManager:
        return self.runner.kv_cache

    def load(self) -> None:
        """Reads the decoder's weights and uploads them to the device."""
        require_support(self.device, self.decoder.program)
        weights = self._decoder_weights
        with self.runtime.lock, allow_signals():
            with self._memory.charge(weights.nbytes, "the model", "unload another model"):
                weights.upload_to_device(self.checkpoint, self.device)
            self.runner = ModelRunner(
                self.decoder,
                weights,
                self.device,
                self.kv_cache_dtype,
                self._memory,
                self._prefix_cache_bytes,
                self._lifetime,
            )
            self.core = EngineCore(self.runner, self.runtime.lock, self._lifetime)

    def require_open(self) -> None:
        self._lifetime.require_open()

    def close(self) -> None:
        """Frees the weights and caches. Requests that are running fail at their next step."""
        self._lifetime.is_closed = True
        self.encoder_runner.close()
        with self.runtime.lock:
            if self._is_retained:
                self._is_retained = False
                del self._decoder_weights
                if hasattr(self, "runner"):
                    self.runner.close()
                self.runtime.release()

    def resolve_options(self, options: dict[str, Any]) -> Options:
        """Returns the options of a call over the checkpoint's defaults."""
        self.require_open()
        generation_config = self.checkpoint.generation_config
        return resolve_options(options, generation_config.get, generation_config.origin)

    def create_sequence(self) -> Sequence:
        self.require_open()
        return self.runner.create_sequence()

    @contextmanager
    def open_uncached_sequence(self, rope_length: int) -> Iterator[Sequence]:
        """Yields an empty sequence that bypasses the prefix cache, for a prompt of `rope_length` tokens."""
        sequence = self.create_sequence()
        sequence.restrict_sharing(cache_salt=None, uses_prefix_cache=False)
        try:
            with self.runtime.lock:
                sequence.set_rope_length(rope_length)
            yield sequence
        finally:
            with self.runtime.lock:
                sequence.release()

    def create_request(
        self,
        prompt: PreparedPrompt,
        options: Options,
        start_time: float,
        *,
        sequence: Sequence | None = None,
        is_continuation: bool = False,
        group: Hashable | None = None,
    ) -> GenerationRequest:
        """Returns a generation request that is not submitted yet. `max_time` counts from `start_time`.

        With a session's `sequence`, `prompt` describes all of its tokens. `is_continuation` means that they end in a
        completion, whose text this request continues.
        """
        self.require_open()
        output_processor = OutputProcessor(prompt.ids, options, self.info, start_time)
        if is_continuation:
            output_processor.resume_text(prompt.ids)
        owns_sequence = sequence is None
        if sequence is None:
            sequence = self.create_sequence()
            sequence.restrict_sharing(options.cache_salt, options.cache_prompt)
        speculator = self._create_speculator(prompt.ids.tolist(), options) if options.speculate else None
        return GenerationRequest(
            sequence, self.kv_cache, prompt, output_processor, speculator, owns_sequence=owns_sequence, group=group
        )

    def forward(self, sequence: Sequence, output_count: int, top_k: int = 0) -> dict[str, Floats]:
        """Computes the pending tokens of `sequence`, and returns the outputs of the last `output_count`."""
        request = ForwardRequest(sequence, self.kv_cache, self.decoder.program, output_count, top_k)
        self.core.run_request(request)
        return request.outputs

    # The rest implements `edgeinfer.inputs.prepared.InputEncoder`.

    def embed(self, token_ids: SequenceOf[int] | NDArray[np.int64]) -> Floats:
        return self.runner.embedding_table.look_up(token_ids)

    def require_image_encoder(self) -> None:
        _ = self.encoder_runner.encoder

    def encode_image(
        self, image: RawImage, layout: ImageLayout, options: Options
    ) -> tuple[Features, VisionTiming | None]:
        key = EncoderCacheKey(image.digest, layout.tile_specs, options.cache_salt) if options.cache_prompt else None
        return self.encoder_runner.encode_image(image, layout, key, self.core.run_device_call)

    def _create_speculator(self, token_ids: list[int], options: Options) -> Speculator:
        draft_proposer = None
        if self.draft is not None:
            model = DraftModel(self.draft.runner, self.draft.info.vocab_size, self.draft.info.context_length)
            draft_proposer = DraftProposer(model, token_ids, self.info.vocab_size, options)
        return Speculator(self.core.cost_model, NgramProposer(token_ids), draft_proposer)


def choose_precision(weights: object, checkpoint: Checkpoint, device: object) -> str:
    """Returns the precision that `load(weights=..., device=...)` means for `checkpoint`."""
    if weights is not None and (not isinstance(weights, str) or weights not in PRECISIONS):
        raise InputError(f"weights is {format_value(weights)}", hint=f"use one of {', '.join(PRECISIONS)}")
    if checkpoint.packed is None:
        return weights or ("float" if str(device).startswith("torch") else "int8")
    if weights not in (None, checkpoint.packed.weights):
        raise InputError(
            f"{checkpoint.directory} is packed at {checkpoint.packed.weights} and cannot run at {weights}",
            hint="omit weights, or load the original checkpoint",
        )
    return checkpoint.packed.weights


def _choose_context_length(decoder: Decoder, context: int | None) -> int:
    position_limit = min((rotary.limit for rotary in decoder.rotaries), default=MAX_POSITIONS)
    if context is not None and context > position_limit:
        raise InputError(
            f"context is {context}, and this model's positions end at {position_limit}", hint="use a smaller context"
        )
    return context or min(decoder.trained_context_length, position_limit)


def _estimate_encoder_bytes(checkpoint: Checkpoint, decoder: Decoder, precision: str) -> int:
    """Estimates an image encoder's size on the device from the number of parameters outside the decoder."""
    parameter_count = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
    decoder_parameter_count = sum(weight.n * weight.k for weight in {*decoder.program.weights, decoder.embedding_table})
    return max(parameter_count - decoder_parameter_count, 0) * (2 if precision == "float" else 1)
