"""`Model`, the public interface of a loaded model."""

from __future__ import annotations

import os
import time
from collections.abc import Generator, Hashable, Iterable
from typing import Any, NoReturn

import numpy as np

from edgeinfer.api.session import Session
from edgeinfer.common.errors import InputTypeError, prefix_errors
from edgeinfer.common.interrupts import signal_safe
from edgeinfer.common.options import PROMPT_OPTIONS, Options, validate_options
from edgeinfer.common.results import Chunk, Output, Result
from edgeinfer.decoding.output_processor import OutputProcessor, collect_result
from edgeinfer.embeddings import NO_ID, Embeddings
from edgeinfer.engine import Engine
from edgeinfer.engine.streams import run_batch, stream_request
from edgeinfer.engine.tasks.generation import GenerationRequest
from edgeinfer.inputs.padding import split_batch
from edgeinfer.inputs.prepared import materialize_prompt
from edgeinfer.inputs.prompt import Prompt, prepare_prompt, tokenize_prompt, validate_prompt


class Model:
    """A loaded language model, which threads may share.

    A prompt is a string, a list of messages, token ids or embeddings. `Options` lists the generation options;
    `forward`, `tokenize` and `embed` take those that affect the prompt.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.checkpoint = engine.checkpoint
        self.scheduler = engine.core

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        engine = self.engine
        return f"Model({str(engine.info.directory)!r}, weights={engine.precision!r}, device={engine.device.name!r})"

    def __reduce__(self) -> NoReturn:
        raise InputTypeError(
            "a model cannot be copied or pickled", hint="share it among threads, or load it in each process"
        )

    @signal_safe
    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Returns the whole completion."""
        return collect_result(self.stream(prompt, **options))

    @signal_safe
    def stream(self, prompt: Prompt, **options: Any) -> Generator[Chunk, None, None]:
        """Yields the completion chunk by chunk. Invalid input raises at the call. Closing the stream cancels it."""
        request = self._create_request(prompt, self.engine.resolve_options(options), time.monotonic())
        return stream_request(self.scheduler, request)

    @signal_safe
    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Result]:
        """Returns what `generate` would for each prompt, decoding them together. All are validated first."""
        start_time = time.monotonic()
        batch = split_batch(prompts, self.engine.resolve_options(options))
        for index, (prompt, prompt_options) in enumerate(batch):
            with prefix_errors(f"prompt {index}"):
                validate_generation(prompt, prompt_options, self.engine)
        group = object()
        requests = (self._create_request(prompt, prompt_options, start_time, group) for prompt, prompt_options in batch)
        return run_batch(self.scheduler, requests)

    @signal_safe
    def submit(self, prompt: Prompt, *, group: Hashable | None = None, **options: Any) -> GenerationRequest:
        """Queues a request for a caller that runs `scheduler.step` itself.

        Requests with an equal `group` count as one when the scheduler shares the model fairly.
        """
        if not isinstance(group, Hashable):
            raise InputTypeError(f"group is a {type(group).__name__}", hint="pass a hashable value, such as a string")
        request = self._create_request(prompt, self.engine.resolve_options(options), time.monotonic(), group)
        self.scheduler.submit(request)
        return request

    @signal_safe
    def session(self, path: str | os.PathLike[str] | None = None) -> Session:
        """Returns an empty session, or the one that `Session.save` wrote to `path`."""
        return Session(self.engine, path)

    @signal_safe
    def forward(self, prompt: Prompt, **options: Any) -> Output:
        """Returns the logits and the final hidden state of every token."""
        with self.session() as session:
            return session.forward(prompt, **options)

    @signal_safe
    def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        """Returns the token ids that the model would see."""
        self.engine.require_open()
        return tokenize_prompt(prompt, Options(**validate_options(options, PROMPT_OPTIONS)), self.engine.info)

    @signal_safe
    def embed(self, prompt: Prompt, **options: Any) -> Embeddings:
        """Returns the input embeddings that the model would see. Generating from them equals doing so from `prompt`."""
        engine = self.engine
        engine.require_open()
        prepared = prepare_prompt(prompt, Options(**validate_options(options, PROMPT_OPTIONS)), engine.info, engine)
        return materialize_prompt(prepared, engine)

    @signal_safe
    def close(self) -> None:
        """Frees the weights and the KV cache."""
        for engine in filter(None, (self.engine, self.engine.draft)):
            engine.close()
            engine.checkpoint.close()

    def _create_request(
        self, prompt: Prompt, options: Options, start_time: float, group: Hashable | None = None
    ) -> GenerationRequest:
        prepared = prepare_prompt(prompt, options, self.engine.info, self.engine)
        return self.engine.create_request(prepared, options, start_time, group=group)


def validate_generation(prompt: Prompt, options: Options, engine: Engine) -> None:
    """Raises the errors that creating a request would, without needing the weights."""
    token_count = sum(map(len, validate_prompt(prompt, options, engine.info, engine)))
    OutputProcessor(np.full(token_count, NO_ID, np.int64), options, engine.info)
