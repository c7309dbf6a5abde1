"""Computes the logprobs of a prompt's own tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from edgeinfer.common.options import Options
from edgeinfer.common.results import Logprob
from edgeinfer.decoding.sampling import Sampler
from edgeinfer.entrypoints.server.request_group import RequestGroup

if TYPE_CHECKING:
    from edgeinfer.api.model import Model

_TOKENS_PER_FORWARD = 64  # Each token has a logit for the whole vocabulary.


def compute_prompt_logprobs(
    model: Model, token_ids: list[int], top_count: int, cache_options: dict[str, Any], group: RequestGroup
) -> list[Logprob]:
    """Returns the logprob of every token but the first, with `top_count` alternatives. Stops early if cancelled."""
    sampler = Sampler(Options(), model.engine.info.vocab_size)
    logprobs: list[Logprob] = []
    with model.session() as session:
        for start in range(0, len(token_ids) - 1, _TOKENS_PER_FORWARD):
            if group.is_cancelled:
                break
            target_ids = token_ids[start + 1 : start + 1 + _TOKENS_PER_FORWARD]
            logits = session.forward(token_ids[start : start + len(target_ids)], **cache_options).logits
            logprobs += [
                sampler.compute_logprob(row, token, top_count) for row, token in zip(logits, target_ids, strict=True)
            ]
    return logprobs
