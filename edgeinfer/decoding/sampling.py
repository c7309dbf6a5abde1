"""Samples a token from logits: bans, biases, penalties, temperature, top-k, top-p and min-p, in transformers' order."""

import math
import random
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeinfer._sampling import Penalties, Workspace, search_cumulative
from edgeinfer.common.errors import InputError
from edgeinfer.common.options import Options
from edgeinfer.common.results import Alternative, Logprob
from edgeinfer.decoding.suppression import TokenSuppressor
from edgeinfer.embeddings import NO_ID

GrammarMask = Callable[[NDArray[np.float32]], None]  # sets the logits of disallowed tokens to -inf, in place


class Distribution(NamedTuple):
    """Token `ids[i]`, or token `i` if `ids` is None, has the probability `weights[i] / total`."""

    ids: NDArray[np.int32] | None
    weights: NDArray[np.float32]
    total: float

    def select_token(self, uniform: float) -> int:
        """Returns the token for a uniform random number in [0, 1), by inverse transform sampling."""
        index = search_cumulative(self.weights, uniform * self.total)
        return index if self.ids is None else self.ids.item(index)


class Sampler:
    """Samples the tokens of one sequence.

    `prompt_ids` has NO_ID for embeddings without a token id. `may_mask` declares that `sample` may get a grammar
    mask, which can leave only the lowest logit, and so disables top-k pruning.
    """

    def __init__(
        self,
        options: Options,
        vocab_size: int,
        prompt_ids: Sequence[int] = (),
        may_mask: bool = False,
        stop_token_ids: Collection[int] = (),
    ) -> None:
        # Like transformers, this ignores suppressed ids that are outside the vocabulary.
        suppressed_ids = (token_id for token_id in options.suppress_tokens if token_id < vocab_size)
        biases = {**options.logit_bias, **dict.fromkeys(suppressed_ids, -math.inf)}
        self._banned_ids = np.array([token_id for token_id, bias in biases.items() if bias == -math.inf], np.intp)
        _validate_options(options, vocab_size, len(self._banned_ids))
        self._options = options
        self._vocab_size = vocab_size
        self._workspace = Workspace(vocab_size)
        self._random = random.Random(options.seed)
        self._suppressor = TokenSuppressor(options, vocab_size, prompt_ids, stop_token_ids)

        top_k = options.top_k if options.temperature else 1
        self._top_k = top_k if top_k < vocab_size else 0
        self._top_ids = np.empty(self._top_k, np.int32)
        self._top_logits = np.empty(self._top_k, np.float32)

        presence, frequency = options.presence_penalty, options.frequency_penalty
        self._penalties = Penalties(vocab_size, options.repetition_penalty, presence, frequency)
        for token_id, bias in biases.items():
            self._penalties.set_bias(token_id, bias)
        for token_id in prompt_ids:
            if token_id != NO_ID:
                self._penalties.add_prompt_token(token_id)

        may_raise_logits = (
            options.repetition_penalty < 1
            or min(frequency, presence + frequency) < 0
            or any(bias > 0 for bias in biases.values())
        )
        self._needs_all_logits = may_mask or may_raise_logits or not self._top_k or options.logprobs is not None

    @property
    def required_top_k(self) -> int:
        """The number of largest logits that must be exact for the next token, or 0 for all of them.

        One more per draft token suffices to verify draft tokens.
        """
        if self._needs_all_logits:
            return 0
        count = self._top_k + len(self._penalties) + self._suppressor.max_banned_count
        return count if count < self._vocab_size else 0

    def compute_distribution(self, logits: NDArray[np.float32]) -> Distribution:
        """Returns the next token's distribution, which is valid until the next call. Overwrites `logits`."""
        options = self._options
        self._penalties.apply(logits)
        ids = None
        if self._top_k:
            self._workspace.select_top_k(logits, self._top_ids, self._top_logits)
            ids, logits = self._top_ids, self._top_logits
        total = self._workspace.compute_weights(logits, options.temperature or 1, options.top_p, options.min_p)
        return Distribution(ids, logits, total)

    def accept_token(self, token_id: int) -> None:
        """Records a generated token for the penalties and bans."""
        self._penalties.add_output_token(token_id)
        self._suppressor.accept_token(token_id)

    def sample(self, logits: NDArray[np.float32], mask: GrammarMask | None = None) -> tuple[int, Logprob | None]:
        """Samples and accepts a token. Returns it with its log-probability, if requested. May overwrite `logits`."""
        alternative_count = self._options.logprobs
        scores = logits if alternative_count is None else logits.copy()
        self._apply_bans(scores, mask)
        token_id = self.compute_distribution(scores).select_token(self._random.random())
        self.accept_token(token_id)
        return token_id, None if alternative_count is None else self.compute_logprob(
            logits, token_id, alternative_count
        )

    def compute_logprob(self, logits: NDArray[np.float32], token_id: int, alternative_count: int) -> Logprob:
        """Returns the log-probabilities of `token_id` and of the likeliest tokens. Overwrites `logits`."""
        count = max(alternative_count, 1)  # log-sum-exp needs the maximum
        top_ids = np.empty(count, np.int32)
        top_logits = np.empty(count, np.float32)
        self._workspace.select_top_k(logits, top_ids, top_logits)
        token_logit = logits.item(token_id)
        log_sum_exp = top_logits.item(0) + math.log(self._workspace.compute_weights(logits, 1, 1, 0))
        alternatives = [
            Alternative(top_ids.item(rank), top_logits.item(rank) - log_sum_exp) for rank in range(alternative_count)
        ]
        return Logprob(token_id, token_logit - log_sum_exp, alternatives)

    def _apply_bans(self, logits: NDArray[np.float32], mask: GrammarMask | None) -> None:
        """Applies the grammar, and then the suppressor's bans unless they would leave no token."""
        suppressed_ids = self._suppressor.get_banned_tokens()
        if mask is None and not suppressed_ids:
            return
        logits[self._banned_ids] = -np.inf  # first, so that the checks for a remaining token see these bans
        if mask is not None:
            mask(logits)
        if suppressed_ids:
            original_logits = logits[suppressed_ids]
            logits[suppressed_ids] = -np.inf
            if logits.max() == -np.inf:
                logits[suppressed_ids] = original_logits


def _validate_options(options: Options, vocab_size: int, banned_count: int) -> None:
    largest_id = max(options.logit_bias, default=0)
    if largest_id >= vocab_size:
        raise InputError(
            f"logit_bias names id {largest_id}, outside the vocabulary", hint=f"use ids from 0 to {vocab_size - 1}"
        )
    if banned_count == vocab_size:
        raise InputError(f"logit_bias or suppress_tokens bans all {vocab_size} tokens", hint="allow at least one")
    if (options.logprobs or 0) > vocab_size:
        raise InputError(f"logprobs={options.logprobs} exceeds the vocabulary", hint=f"request at most {vocab_size}")
