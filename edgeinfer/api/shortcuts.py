"""`run` and `embed`, for scripts that do not keep a model object. The last model that they loaded stays loaded."""

import gc
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from edgeinfer.api.loading import LOAD_DEFAULTS, Source, create_validator, load_model, resolve_source
from edgeinfer.api.model import Model
from edgeinfer.common.errors import InputTypeError
from edgeinfer.common.interrupts import signal_safe
from edgeinfer.common.options import OPTION_TYPES, PROMPT_OPTIONS, validate_options
from edgeinfer.common.results import Result
from edgeinfer.embeddings import Embeddings
from edgeinfer.engine.engine import Engine, choose_precision
from edgeinfer.inputs.prompt import Prompt

_lock = threading.Lock()
_cached_models: dict[str, Model] = {}  # at most one, keyed by its source and settings


class SplitOptions(NamedTuple):
    load_settings: dict[str, Any]
    call_options: dict[str, Any]


@signal_safe
def run(prompt: Prompt, model: Model | Source | None = None, **options: Any) -> Result:
    """Calls `Model.generate` on a model or a source. It takes the settings of `load` too."""
    load_settings, options = split_options(model, options, tuple(OPTION_TYPES))
    if not isinstance(model, Model):
        validate = create_validator(prompt, options, generates=True)
        model = _get_cached_model(resolve_source(model), load_settings, validate)
    return model.generate(prompt, **options)


@signal_safe
def embed(prompt: Prompt, model: Model | Source | None = None, **options: Any) -> Embeddings:
    """Calls `Model.embed` on the model that `run` would use."""
    load_settings, options = split_options(model, options, PROMPT_OPTIONS)
    if not isinstance(model, Model):
        validate = create_validator(prompt, options, generates=False)
        model = _get_cached_model(resolve_source(model), load_settings, validate)
    return model.embed(prompt, **options)


def split_options(model: Model | Source | None, options: dict[str, Any], allowed: tuple[str, ...]) -> SplitOptions:
    """Separates the settings of `load` from the other options, which must be among `allowed`."""
    validate_options(
        {name: None if name in LOAD_DEFAULTS else value for name, value in options.items()}, (*allowed, *LOAD_DEFAULTS)
    )
    load_settings = {name: options[name] for name in LOAD_DEFAULTS if options.get(name) is not None}
    if load_settings and isinstance(model, Model):
        raise InputTypeError(f"{', '.join(load_settings)} cannot change on a loaded model", hint="pass that to load()")
    return SplitOptions(load_settings, {name: value for name, value in options.items() if name not in LOAD_DEFAULTS})


def _get_cached_model(source: Source, settings: dict[str, Any], validate: Callable[[Engine], None]) -> Model:
    settings = LOAD_DEFAULTS | settings
    absolute_paths = {name: _make_absolute(settings[name]) for name in ("adapter", "draft")}
    # The precision is compared separately, since None and "int8" may mean the same.
    key = repr((_make_absolute(source), settings | absolute_paths | {"weights": None}))
    with _lock:
        if key not in _cached_models or not _is_reusable(_cached_models[key], settings):
            if _cached_models:
                # Frees the memory without closing the model, which another thread may be using. Old tracebacks can
                # hold it in a reference cycle.
                _cached_models.clear()
                gc.collect()
            _cached_models[key] = load_model(source, settings, validate)
        return _cached_models[key]


def _is_reusable(model: Model, settings: dict[str, Any]) -> bool:
    if any(engine.checkpoint.has_changed() for engine in filter(None, (model.engine, model.engine.draft))):
        return False
    return choose_precision(settings["weights"], model.checkpoint, settings["device"]) == model.engine.precision


def _make_absolute(source: object) -> object:
    """The same relative path names another model after a change of working directory."""
    return Path(source).absolute() if isinstance(source, str | os.PathLike) else source


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.Lock()  # the thread that was loading, if any, does not exist in the child


os.register_at_fork(after_in_child=_reset_after_fork)
