"""Turns an `APIRequest` into the options of `Model.submit`."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from edgeinfer.common.options import format_value
from edgeinfer.entrypoints.server.errors import APIError
from edgeinfer.entrypoints.server.protocol import APIRequest

_REASONING_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_RANDOM_SEED = -1  # As in llama.cpp and vLLM.


def build_options(
    request: APIRequest, default_options: Mapping[str, Any], template_variables: Collection[str]
) -> dict[str, Any]:
    """Returns the options that all jobs of the request share. `default_options` are the operator's."""
    options = {**request.fallback_options, **default_options, **request.options}
    if options.get("seed") == _RANDOM_SEED:
        del options["seed"]
    if request.reasoning_effort is not None:
        _apply_reasoning_effort(options, request.reasoning_effort, template_variables)
    return options | build_cache_options(request)


def build_cache_options(request: APIRequest) -> dict[str, Any]:
    """Returns `cache_salt` and `cache_prompt`.

    A request without an identity gets a salt too, because the engine reuses unsalted cache token by token, which
    would let one client confirm guesses at another's prompt. JSON keeps the identity's fields unambiguous.
    """
    identity = json.dumps(request.cache_identity, sort_keys=True)
    return {"cache_salt": hashlib.sha256(identity.encode()).hexdigest(), "cache_prompt": request.cache_prompt}


def offset_seed(options: dict[str, Any], offset: int) -> dict[str, Any]:
    """Returns the options for choice `offset` of a prompt, whose seed differs from those of its other choices."""
    if "seed" not in options:
        return options
    return options | {"seed": (options["seed"] + offset) % 2**64}


def _apply_reasoning_effort(options: dict[str, Any], effort: str, template_variables: Collection[str]) -> None:
    """Any level turns thinking on, unless the request sets enable_thinking. A template with levels also gets it."""
    if effort == "none":
        options["enable_thinking"] = False
        return
    variables = options.get("chat_template_kwargs", {})
    if "reasoning_effort" in template_variables:
        options["chat_template_kwargs"] = variables | {"reasoning_effort": effort}
    elif effort not in _REASONING_LEVELS:
        raise APIError(
            400,
            f"reasoning_effort is {format_value(effort)}",
            hint=f"pass one of none, {', '.join(_REASONING_LEVELS)}",
            param="reasoning_effort",
            code="invalid_value",
        )
    if "enable_thinking" not in variables:
        options.setdefault("enable_thinking", True)
