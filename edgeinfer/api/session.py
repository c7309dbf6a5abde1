"""A sequence that the user keeps: it can be appended to, rewound and saved."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Generator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NoReturn

import numpy as np

from edgeinfer.api.session_file import restore_session, save_session
from edgeinfer.common.errors import ContextLengthError, Error, InputError, InputTypeError
from edgeinfer.common.interrupts import signal_safe
from edgeinfer.common.options import PROMPT_OPTIONS, Options, format_value, validate_options
from edgeinfer.common.results import Chunk, Output, Result
from edgeinfer.decoding.output_processor import collect_result
from edgeinfer.engine import Engine
from edgeinfer.engine.streams import stream_request
from edgeinfer.engine.tasks.generation import GenerationRequest
from edgeinfer.inputs.continuation import prepare_continuation
from edgeinfer.inputs.prepared import PreparedPrompt
from edgeinfer.inputs.prompt import Prompt, prepare_prompt


@dataclass(slots=True)
class _OpenStream:
    """The request may run ahead of its reader, so the session's length follows the chunks that were delivered."""

    request: GenerationRequest
    initial_length: int  # of the session before the call
    delivered_length: int  # `initial_length` until the first chunk, then the prompt and the delivered tokens


class Session:
    """Each call appends its prompt, and then its completion. A call that fails leaves the session unchanged.

    A string or messages continue the conversation, without a second BOS or system prompt. Any call ends a stream that
    is still open, and the session keeps the tokens that the stream has delivered.
    """

    def __init__(self, engine: Engine, path: str | os.PathLike[str] | None = None) -> None:
        self._engine = engine
        self._sequence = engine.create_sequence()
        self._open_stream: _OpenStream | None = None
        # A finalizer may run in the middle of a step, so it only queues the sequence for release.
        self._finalizer = weakref.finalize(self, engine.core.dropped_sequences.append, self._sequence)
        self._finalizer.atexit = False  # an exit handler may still save the session
        if path is not None:
            try:
                restore_session(path, self._sequence, engine)
            except BaseException:
                self.close()  # or the traceback would keep its blocks
                raise

    def __len__(self) -> int:
        open_stream = self._open_stream
        return open_stream.delivered_length if open_stream else len(self._sequence)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Session(tokens={len(self)})"

    def __reduce__(self) -> NoReturn:
        raise InputTypeError("a session cannot be copied or pickled", hint="rewind it, or save it and open the file")

    @signal_safe
    def forward(self, prompt: Prompt, **options: Any) -> Output:
        """Appends the prompt, and returns the logits and the final hidden state of its tokens."""
        prompt_options = Options(**validate_options(options, PROMPT_OPTIONS))
        prepared = self._prepare_prompt(prompt, prompt_options)
        initial_length = len(self)
        try:
            with self._engine.runtime.lock:
                self._synchronize()
                self._sequence.restrict_sharing(prompt_options.cache_salt, prompt_options.cache_prompt)
                # A single token is a step of the caller's own decoding loop.
                self._sequence.append_prompt(prepared.segments, is_new_prompt=len(prepared) > 1)
            outputs = self._engine.forward(self._sequence, len(prepared))
        except BaseException:
            self._truncate(initial_length)
            raise
        return Output(outputs["logits"], outputs["hidden_states"])

    @signal_safe
    def generate(self, prompt: Prompt | None = None, **options: Any) -> Result:
        """Appends the prompt, if there is one, and the whole completion."""
        initial_length = len(self)
        try:
            return collect_result(self.stream(prompt, **options))
        except BaseException:
            self._truncate(initial_length)
            raise

    @signal_safe
    def stream(self, prompt: Prompt | None = None, **options: Any) -> Generator[Chunk, None, None]:
        """Appends the prompt, if there is one, and the completion as it is read."""
        start_time = time.monotonic()
        engine, sequence = self._engine, self._sequence
        resolved_options = engine.resolve_options(options)
        initial_length = len(self)
        if prompt is not None:
            prepared = self._prepare_prompt(prompt, resolved_options)
        elif resolved_options.attention_mask is not None:
            raise InputError("attention_mask is given without a prompt", hint="omit it, or pass the prompt")
        elif not initial_length:
            raise InputError("the session is empty, so there is nothing to continue", hint="pass a prompt")
        else:
            prepared = PreparedPrompt([])
        history_ids = np.array(sequence.history.token_ids[:initial_length], np.int64)
        request = engine.create_request(
            PreparedPrompt([history_ids, prepared.ids], prepared.vision),
            resolved_options,
            start_time,
            sequence=sequence,
            is_continuation=prompt is None and initial_length > sequence.rope_length,
        )
        with engine.runtime.lock:
            self._synchronize()
            self._open_stream = open_stream = _OpenStream(request, initial_length, initial_length)
            sequence.restrict_sharing(resolved_options.cache_salt, resolved_options.cache_prompt)
            sequence.append_prompt(prepared.segments)
        return self._read_stream(open_stream)

    @signal_safe
    def rewind(self, length: int) -> None:
        """Keeps only the first `length` tokens."""
        if isinstance(length, bool) or not isinstance(length, Integral):
            raise InputTypeError(f"length is {format_value(length)}", hint="pass an integer")
        if not 0 <= length <= len(self):
            raise InputError(
                f"cannot rewind to {length} tokens, since the session has {len(self)}", hint=f"pass 0 to {len(self)}"
            )
        self._synchronize()
        self._truncate(int(length))

    @signal_safe
    def save(self, path: str | os.PathLike[str]) -> None:
        """Atomically writes a file that `Model.session` reopens."""
        self._synchronize()
        save_session(path, self._sequence, self._engine)

    @signal_safe
    def close(self) -> None:
        """Frees the session's KV cache, as dropping it does."""
        lock = self._engine.runtime.lock
        self._finalizer()
        self._open_stream = None
        if not lock.is_owned:  # else the garbage collector called this during a step, and the next one frees it
            with lock:
                self._engine.core.update_queue()

    def _read_stream(self, open_stream: _OpenStream) -> Generator[Chunk, None, None]:
        length = open_stream.request.prompt_tokens
        try:
            if open_stream is self._open_stream:
                for chunk in stream_request(self._engine.core, open_stream.request):
                    length += len(chunk.tokens)
                    open_stream.delivered_length = length
                    is_last = chunk.finish_reason is not None
                    yield chunk
                    if not is_last and open_stream is not self._open_stream:
                        break
                else:
                    return
        except Exception:
            open_stream.delivered_length = open_stream.initial_length
            raise
        raise _create_superseded_error()

    def _synchronize(self) -> None:
        """Ends an open stream, and discards the tokens that it computed but did not deliver."""
        self._engine.require_open()
        if not self._finalizer.alive:
            raise Error("the session is closed", hint="start another")
        self._truncate(len(self))

    def _truncate(self, length: int) -> None:
        with self._engine.runtime.lock:
            open_stream, self._open_stream = self._open_stream, None
            if open_stream:
                open_stream.request.finish(_create_superseded_error())
            self._sequence.truncate(length)

    def _prepare_prompt(self, prompt: Prompt, options: Options) -> PreparedPrompt:
        engine, length = self._engine, len(self)
        engine.require_open()
        if length:
            history_ids = self._sequence.history.token_ids
            if length < len(history_ids):
                history_ids = history_ids[:length]
            prepared = prepare_continuation(prompt, history_ids, options, engine.info, engine)
        else:
            prepared = prepare_prompt(prompt, options, engine.info, engine)
        if length + len(prepared) > engine.info.context_length:
            raise ContextLengthError(
                f"the session's {length} tokens and {len(prepared)} more exceed the context of "
                f"{engine.info.context_length}",
                hint="rewind it, or load the model with a larger context",
            )
        return prepared


def _create_superseded_error() -> Error:
    return Error("a later call on the session has ended this stream", hint="read a stream before the next call")
