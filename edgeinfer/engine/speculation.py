"""Speculative decoding: proposes draft tokens, which the target model verifies in one step.

Every token is still sampled from the target's own logits, in order and with the same random numbers. A draft token
saves a step only if it equals the sampled one, so speculation never changes a completion.
"""

from __future__ import annotations

from collections.abc import Iterable
from time import perf_counter
from typing import NamedTuple

from edgeinfer.checkpoint import Checkpoint
from edgeinfer.common.errors import Error, InputError
from edgeinfer.common.options import Options
from edgeinfer.embeddings import NO_ID
from edgeinfer.engine.model_runner import ModelRunner, ScheduledSequence

MAX_DRAFT_TOKENS = 15
# The lengths of n-gram that are looked up, with the prior probability that the token after a match repeats too.
_NGRAM_PRIORS = {2: 0.25, 3: 0.4, 5: 0.6, 8: 0.75, 16: 0.9}
_UNMEASURED_DRAFT_COST = 0.25  # of a draft model's token, in target steps


class MovingAverage:
    """An exponential moving average, in which a new value has the weight `weight`."""

    __slots__ = ("_prior", "_weight", "value")

    def __init__(self, prior: float, weight: float) -> None:
        self.value = self._prior = prior
        self._weight = weight

    def add_value(self, value: float) -> None:
        self.value += (value - self.value) * self._weight

    def decay_to_prior(self, weight: float) -> None:
        """Without this, an estimate that rules speculation out would never be measured again."""
        self.value += (self._prior - self.value) * weight


class DraftPlan(NamedTuple):
    throughput: float  # expected tokens per unit of cost
    token_count: int


class CostModel:
    """Learns what verifying draft tokens costs on this machine, in units of a single-token step."""

    def __init__(self, is_recurrent: bool) -> None:
        self.step_seconds = 0.0  # of a single-token step; 0 until one has been measured
        self._token_cost = MovingAverage(prior=0.08, weight=0.1)  # of each additional token in a step
        # A step with draft tokens copies the recurrent state, and prunes less of the vocabulary.
        self._fixed_cost = 0.3 if is_recurrent else 0.03

    def record_step(self, draft_token_count: int, seconds: float) -> None:
        if not draft_token_count:
            # A stall is not the machine's speed, so the estimate falls fast and rises slowly.
            estimate = self.step_seconds or seconds
            weight = 0.5 if seconds < estimate else 0.1
            self.step_seconds = estimate + (min(seconds, 2 * estimate) - estimate) * weight
            self._token_cost.decay_to_prior(0.005)
        elif self.step_seconds:
            token_cost = (seconds / self.step_seconds - 1 - self._fixed_cost) / draft_token_count
            self._token_cost.add_value(min(max(token_cost, 0.01), 1))

    def plan_draft(self, acceptance_rates: Iterable[float], batch_size: int, proposal_cost: float = 0) -> DraftPlan:
        """Returns the draft length with the best throughput. Each rate is conditional on the earlier tokens."""
        token_cost = self._token_cost.value
        cost = (1 + token_cost * (batch_size - 1)) / batch_size
        best_plan = DraftPlan(1 / cost, 0)
        cost += self._fixed_cost
        expected_tokens = acceptance_probability = 1.0
        for token_count, acceptance_rate in enumerate(acceptance_rates, 1):
            acceptance_probability *= acceptance_rate
            expected_tokens += acceptance_probability
            cost += token_cost + proposal_cost
            best_plan = max(best_plan, DraftPlan(expected_tokens / cost, token_count))
        return best_plan


class NgramProposer:
    """Prompt lookup: proposes the tokens that followed the previous occurrence of the latest n-gram."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids.copy()
        self._text = "".join(map(_to_character, token_ids))  # one character per token, for the speed of str.rfind
        self._match_length = 0
        self._continuation_index = 0  # of the token that followed the match
        # Indexed by match length. A length that is not looked up shares the average of the next shorter one.
        averages = {length: MovingAverage(prior, weight=0.15) for length, prior in _NGRAM_PRIORS.items()}
        average = averages[min(averages)]
        self._acceptance_rates = []
        for length in range(max(averages) + 1):
            average = averages.get(length, average)
            self._acceptance_rates.append(average)

    def accept_token(self, token_id: int) -> None:
        """Every generated token tests the current match, whether or not it was proposed."""
        is_hit = self._match_length > 0 and self._token_ids[self._continuation_index] == token_id
        if self._match_length:
            self._get_acceptance_rate(self._match_length).add_value(is_hit)
        self._token_ids.append(token_id)
        self._text += _to_character(token_id)
        self._match_length = self._match_length + 1 if is_hit else 0
        self._continuation_index += 1
        for length in _NGRAM_PRIORS:
            if length > self._match_length:
                match_start = self._text.rfind(self._text[-length:], 0, -1)
                if match_start < 0:
                    break
                self._match_length = length
                self._continuation_index = match_start + length

    def estimate_acceptance_rates(self, max_count: int) -> list[float]:
        if not self._match_length:
            return []
        return [self._get_acceptance_rate(self._match_length + offset).value for offset in range(max_count)]

    def propose_tokens(self, count: int) -> list[int]:
        token_ids = self._token_ids[self._continuation_index : self._continuation_index + count]
        token_ids = (token_ids * count)[:count]  # a continuation that reaches the end of the text is a loop
        return token_ids[: token_ids.index(NO_ID)] if NO_ID in token_ids else token_ids

    def _get_acceptance_rate(self, match_length: int) -> MovingAverage:
        return self._acceptance_rates[min(match_length, len(self._acceptance_rates) - 1)]


class DraftModel(NamedTuple):
    runner: ModelRunner
    vocab_size: int
    context_length: int


class DraftProposer:
    """Proposes a smaller model's greedy tokens. That model sees only the inputs that have a token id."""

    def __init__(self, model: DraftModel, token_ids: list[int], target_vocab_size: int, options: Options) -> None:
        self._model = model
        self._target_vocab_size = target_vocab_size
        self._max_length = model.context_length
        self._token_ids = [token_id for token_id in token_ids if 0 <= token_id < model.vocab_size]
        self._sequence = model.runner.create_sequence()
        self._sequence.restrict_sharing(options.cache_salt, options.cache_prompt)
        self._sequence.cache_state.prompt_length = len(self._token_ids)
        self._verified_length = 0  # the prefix of the sequence that is known to equal `_token_ids`
        self._unverified_ids: list[int] = []
        self._acceptance_rate = MovingAverage(prior=0.7, weight=0.1)
        self.token_seconds = 0.0  # 0 until measured

    def accept_token(self, token_id: int) -> None:
        if token_id < self._model.vocab_size:
            self._token_ids.append(token_id)
        if not self._unverified_ids:
            self._acceptance_rate.decay_to_prior(0.01)
            return
        is_hit = self._unverified_ids[0] == token_id
        self._acceptance_rate.add_value(is_hit)
        self._unverified_ids = self._unverified_ids[1:] if is_hit else []
        self._verified_length = min(self._verified_length + is_hit, len(self._sequence))

    def estimate_acceptance_rates(self, max_count: int) -> list[float]:
        if not self._token_ids:
            return []
        return [self._acceptance_rate.value] * min(max_count, self._max_length - len(self._token_ids))

    def propose_tokens(self, count: int) -> list[int]:
        sequence, kv_cache = self._sequence, self._model.runner.kv_cache
        self._unverified_ids = []
        try:
            sequence.truncate(min(self._verified_length, len(self._token_ids) - 1))
            sequence.append_tokens(self._token_ids[len(sequence) :])
            self._verified_length = len(sequence)
            kv_cache.match_prefix(sequence.cache_state, len(sequence) - 1)
            self._unverified_ids.append(self._predict_token())
            # A recurrent model needs this snapshot to return to after a rejection.
            kv_cache.cache_blocks(sequence.cache_state, is_final=kv_cache.is_recurrent)
            while len(self._unverified_ids) < count:
                sequence.append_tokens(self._unverified_ids[-1:])
                self._unverified_ids.append(self._predict_token())
        except Error:  # such as no memory or an overflow; the completion continues without this proposer
            self._max_length = 0
            self.close()
        return self._unverified_ids.copy()

    def close(self) -> None:
        self._sequence.release()

    def _predict_token(self) -> int:
        """Computes the pending tokens, and returns the likeliest next one. It runs inside the target's step."""
        sequence, runner = self._sequence, self._model.runner
        is_decode = sequence.pending_token_count <= 2
        start = perf_counter()
        while sequence.pending_token_count:
            runner.kv_cache.allocate_slots(sequence.cache_state)
            token_count = runner.kv_cache.choose_chunk_size(sequence.cache_state, runner.max_batch_tokens)
            output_count = int(token_count == sequence.pending_token_count)
            output = runner.execute_batch([ScheduledSequence(sequence, token_count, output_count)], top_k=1)
            if not output.is_finite:
                raise runner.create_numeric_error(sequence.computed_token_count - 1)
        if is_decode:  # like `CostModel.step_seconds`, the estimate falls at once and rises slowly
            seconds = perf_counter() - start
            self.token_seconds = min(1.05 * self.token_seconds, seconds) or seconds
        return int(output.outputs["logits"][0, : self._target_vocab_size].argmax())


class Speculator:
    """Before each step, chooses the proposer and the draft length with the best expected throughput, often none."""

    def __init__(
        self, cost_model: CostModel, ngram_proposer: NgramProposer, draft_proposer: DraftProposer | None
    ) -> None:
        self._cost_model = cost_model
        self._ngram_proposer = ngram_proposer
        self._draft_proposer = draft_proposer

    def accept_token(self, token_id: int) -> None:
        self._ngram_proposer.accept_token(token_id)
        if self._draft_proposer:
            self._draft_proposer.accept_token(token_id)

    def propose_tokens(self, max_count: int, batch_size: int) -> list[int]:
        cost_model, draft_proposer = self._cost_model, self._draft_proposer
        max_count = min(max_count, MAX_DRAFT_TOKENS)
        ngram_rates = self._ngram_proposer.estimate_acceptance_rates(max_count)
        if not ngram_rates and not draft_proposer:
            return []
        ngram_plan = cost_model.plan_draft(ngram_rates, batch_size)
        if draft_proposer and cost_model.step_seconds:
            proposal_cost = draft_proposer.token_seconds / cost_model.step_seconds or _UNMEASURED_DRAFT_COST
            draft_rates = draft_proposer.estimate_acceptance_rates(max_count)
            draft_plan = cost_model.plan_draft(draft_rates, batch_size, proposal_cost)
            if draft_plan.token_count and draft_plan.throughput > ngram_plan.throughput:
                return draft_proposer.propose_tokens(draft_plan.token_count)
        return self._ngram_proposer.propose_tokens(ngram_plan.token_count) if ngram_plan.token_count else []

    def close(self) -> None:
        if self._draft_proposer:
            self._draft_proposer.close()


def require_same_tokenizer(draft: Checkpoint, target: Checkpoint) -> None:
    if draft.tokenizer is None or target.tokenizer is None:
        return
    sample = "The quick brown fox, 1234 times:\n\tnaïve 世界 def f(x): return x"
    draft_ids = draft.tokenizer.encode(sample, add_special_tokens=False)
    if draft_ids != target.tokenizer.encode(sample, add_special_tokens=False):
        raise InputError(
            f"the draft model {draft.directory} has a different tokenizer from {target.directory}",
            hint="use a smaller model with the same tokenizer",
        )


def _to_character(token_id: int) -> str:
    return chr(token_id % 0x110000)
