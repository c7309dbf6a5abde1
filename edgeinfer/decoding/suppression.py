"""Token bans that change from step to step: minimum length, `begin_suppress_tokens` and repeated n-grams."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from edgeinfer.common.options import Options
from edgeinfer.embeddings import NO_ID


class TokenSuppressor:
    """Tracks one sequence, and lists the tokens that may not come next. The rules are those of transformers.

    `prompt_ids` has NO_ID for embeddings without a token id. An n-gram that includes one matches nothing.
    """

    def __init__(
        self, options: Options, vocab_size: int, prompt_ids: Sequence[int], stop_token_ids: Collection[int]
    ) -> None:
        self._min_new_tokens = options.min_new_tokens
        if self._min_new_tokens is None:
            self._min_new_tokens = options.min_length - len(prompt_ids)
        self._stop_token_ids = [token_id for token_id in stop_token_ids if 0 <= token_id < vocab_size]
        self._begin_token_ids = [token_id for token_id in options.begin_suppress_tokens if token_id < vocab_size]
        self._new_token_count = 0
        self._ngram_size = options.no_repeat_ngram_size
        # Both stay empty without `no_repeat_ngram_size`.
        self._token_ids: list[int] = []
        self._indices_by_token: defaultdict[int, list[int]] = defaultdict(list)
        if self._ngram_size:
            for token_id in prompt_ids:
                self._record_token(token_id)

    @property
    def max_banned_count(self) -> int:
        """An upper bound on the number of banned tokens. It grows by at most 1 with each accepted token."""
        return len(self._get_length_bans()) + len(self._indices_by_token)

    def get_banned_tokens(self) -> list[int]:
        return self._get_length_bans() + self._get_ngram_bans()

    def accept_token(self, token_id: int) -> None:
        self._new_token_count += 1
        if self._ngram_size:
            self._record_token(token_id)

    def _record_token(self, token_id: int) -> None:
        if token_id != NO_ID:
            self._indices_by_token[token_id].append(len(self._token_ids))
        self._token_ids.append(token_id)

    def _get_length_bans(self) -> list[int]:
        banned = []
        if self._new_token_count == 0:
            banned += self._begin_token_ids
        if self._new_token_count < (self._min_new_tokens or 0):
            banned += self._stop_token_ids
        return banned

    def _get_ngram_bans(self) -> list[int]:
        """Returns each token that followed an earlier occurrence of the last n - 1 tokens."""
        token_ids = self._token_ids
        if not 0 < self._ngram_size <= len(token_ids):
            return []
        if self._ngram_size == 1:
            return list(self._indices_by_token)
        prefix = token_ids[1 - self._ngram_size :]
        if NO_ID in prefix:
            return []
        next_indices = (index + 1 for index in self._indices_by_token[prefix[-1]][:-1])
        return [
            token_ids[index]
            for index in next_indices
            if index >= len(prefix) and token_ids[index] != NO_ID and token_ids[index - len(prefix) : index] == prefix
        ]
