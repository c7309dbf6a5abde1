"""`load`: from a path or hub id to a `Model`."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from numbers import Integral
from typing import Any

from edgeinfer.api.model import Model, validate_generation
from edgeinfer.backends.kv_cache_dtype import validate_kv_cache_setting
from edgeinfer.common.errors import InputError, InputTypeError
from edgeinfer.common.interrupts import signal_safe
from edgeinfer.common.options import Options, format_value, validate_options
from edgeinfer.engine import Engine, Runtime
from edgeinfer.engine.speculation import require_same_tokenizer
from edgeinfer.inputs.prompt import Prompt, parse_prompt, validate_prompt
from edgeinfer.weights.resolver import resolve_checkpoint

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Source = str | os.PathLike[str]


def load(
    source: Source | None = None,
    *,
    weights: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    adapter: Source | None = None,
    draft: Source | None = None,
    prefix_cache: int | None = None,
    kv_cache: str = "auto",
    **unknown: object,
) -> Model:
    """Loads a directory, a checkpoint file or a hub id; by default `EDGEINFER_MODEL`, else SmolLM2-360M-Instruct.

    `weights` defaults to int8, to a packed model's own precision, or to float on a PyTorch device. `adapter` is a LoRA
    adapter to merge, and `draft` a smaller model with the same tokenizer, for speculative decoding. `prefix_cache` is
    the MiB of KV cache that is kept for earlier prompts. `kv_cache` is its dtype: "auto", "int8" or "int16".
    """
    validate_options(unknown, LOAD_DEFAULTS)
    settings = {
        "weights": weights,
        "device": device,
        "threads": threads,
        "context": context,
        "adapter": adapter,
        "draft": draft,
        "prefix_cache": prefix_cache,
        "kv_cache": kv_cache,
    }
    return load_model(source, settings)


LOAD_DEFAULTS: dict[str, Any] = load.__kwdefaults__ or {}


@signal_safe
def load_model(
    source: Source | None,
    settings: dict[str, Any],
    validate: Callable[[Engine], object] | None = None,
    runtime: Runtime | None = None,
) -> Model:
    """Implements `load`, whose keyword arguments are `settings`.

    `validate` runs before the weights are read, which may take minutes, so that an invalid prompt fails early.
    Models that are given the same `runtime` share its threads, devices and memory budget.
    """
    settings = LOAD_DEFAULTS | settings
    context = validate_count("context", settings["context"])
    prefix_cache = validate_count("prefix_cache", settings["prefix_cache"], minimum=0)
    runtime = runtime or Runtime(validate_count("threads", settings["threads"]))
    validate_kv_cache_setting(settings["kv_cache"])
    shared_settings = {"device": settings["device"], "prefix_cache": prefix_cache, "kv_cache": settings["kv_cache"]}
    with ExitStack() as on_failure:
        checkpoint = resolve_checkpoint(resolve_source(source), settings["adapter"])
        on_failure.callback(checkpoint.close)
        engine = Engine(checkpoint, runtime, weights=settings["weights"], context=context, **shared_settings)
        on_failure.callback(engine.close)
        if validate is not None:
            validate(engine)
        # Before the weights, since building a large vocabulary briefly takes twice the memory that it keeps.
        _ = checkpoint.tokenizer
        if settings["draft"] is not None:
            draft_checkpoint = resolve_checkpoint(settings["draft"])
            on_failure.callback(draft_checkpoint.close)
            require_same_tokenizer(draft_checkpoint, checkpoint)
            weights = None if draft_checkpoint.packed else engine.precision
            engine.draft = Engine(draft_checkpoint, runtime, weights=weights, **shared_settings)
            on_failure.callback(engine.draft.close)
            engine.draft.load()
        engine.load()
        on_failure.pop_all()
    return Model(engine)


def create_validator(prompt: Prompt, options: dict[str, Any], *, generates: bool) -> Callable[[Engine], None]:
    """Checks the prompt's form now, before any download, and returns the `validate` argument of `load_model`."""
    checked_options = validate_options(options)
    parse_prompt(prompt, checked_options.get("attention_mask"))

    def validate(engine: Engine) -> None:
        if generates:
            validate_generation(prompt, engine.resolve_options(options), engine)
        else:
            validate_prompt(prompt, Options(**checked_options), engine.info, engine)

    return validate


def resolve_source(source: Source | None) -> Source:
    """Returns `source`, or the default model if it is None."""
    return (os.environ.get("EDGEINFER_MODEL") or DEFAULT_MODEL) if source is None else source


def validate_count(name: str, value: object, minimum: int = 1) -> int | None:
    """Returns an optional integer setting as an `int`."""
    if value is None:
        return None
    hint = f"use an integer of {minimum} or more, or None"
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputTypeError(f"{name} is {format_value(value)}", hint=hint)
    if int(value) < minimum:
        raise InputError(f"{name} is {value}", hint=hint)
    return int(value)
