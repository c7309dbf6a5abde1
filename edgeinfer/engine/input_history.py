"""A sequence's inputs, kept so that any part can be recomputed, and their prefix hashes."""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeinfer.embeddings import Embeddings, Span
from edgeinfer.engine.lifetime import Lifetime
from edgeinfer.ir.program import Floats
from edgeinfer.weights import Weights

_pack_position = struct.Struct("<3i").pack
_LOOKUP_CHUNK_SIZE = 256


class EmbeddingTable:
    """Looks up text tokens. It hashes a token by its embedding, so ids and equal user embeddings share a cache."""

    def __init__(self, weights: Weights, lifetime: Lifetime) -> None:
        self._weights: Weights | None = weights
        self._lifetime = lifetime
        self._digests: dict[int, bytes] = {}

    def look_up(self, token_ids: Sequence[int] | NDArray[np.int64]) -> Floats:
        weights = self._weights
        if weights is None:
            raise self._lifetime.create_error()
        return weights.embed(token_ids)

    def close(self) -> None:
        self._weights = None

    def compute_digests(self, token_ids: list[int]) -> list[bytes]:
        new_ids = list({token_id for token_id in token_ids if token_id not in self._digests})
        for start in range(0, len(new_ids), _LOOKUP_CHUNK_SIZE):
            chunk_ids = new_ids[start : start + _LOOKUP_CHUNK_SIZE]
            self._digests.update(zip(chunk_ids, _compute_digests(self.look_up(chunk_ids), None), strict=True))
        return [self._digests[token_id] for token_id in token_ids]


class TextSpan(NamedTuple):
    """Consecutive text tokens, the first of which has the RoPE position `base`."""

    base: int
    token_ids: list[int]


class InputHistory:
    """Text is kept as token ids. Only user embeddings and image features are kept as floats, without a copy.

    The prefix hash of a token covers the seed, and the embedding and position of that token and all before it. So a
    block that is cached under a hash is valid for any sequence that has that hash.
    """

    def __init__(self, table: EmbeddingTable) -> None:
        self._table = table
        self.token_ids: list[int] = []  # NO_ID for an embedding without one
        self.seed = b""
        self._hashes: list[bytes] = []
        self._spans: list[Span] = []  # the tokens that are given as embeddings
        self._span_starts: list[int] = []  # the index of each span's first token

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def embedding_bytes(self) -> int:
        return sum(count_embedding_bytes(span.rows) for span in self._spans)

    def append_embeddings(self, embeddings: Embeddings) -> None:
        span = Span(self._get_text_position(len(self), len(self._spans) - 1), embeddings)
        self._span_starts.append(len(self))
        self._spans.append(span)
        self.token_ids += embeddings.ids.tolist()

    def truncate(self, length: int) -> None:
        span_count = bisect_right(self._span_starts, length - 1)
        del self._spans[span_count:], self._span_starts[span_count:]
        del self.token_ids[length:], self._hashes[length:]
        if self._spans:
            self._spans[-1] = self._spans[-1].slice_tokens(0, length - self._span_starts[-1])

    def set_seed(self, seed: bytes) -> None:
        """`seed` stands for whatever else determines the cached values, or who may share them."""
        self.seed = seed
        self._hashes = []

    def compute_hashes(self, length: int) -> list[bytes]:
        """Returns the prefix hashes of at least the first `length` tokens."""
        hashes = self._hashes
        for span in self.iterate_spans(len(hashes), length):
            if isinstance(span, TextSpan):
                digests = self._table.compute_digests(span.token_ids)
                positions = [[position] * 3 for position in range(span.base, span.base + len(digests))]
            else:
                digests = _compute_digests(span.rows.rows, span.rows.extras)
                positions = span.get_positions().tolist()
            prefix_hash = hashes[-1] if hashes else self.seed
            for digest, position in zip(digests, positions, strict=True):
                prefix_hash = sha256(prefix_hash + _pack_position(*position) + digest).digest()
                hashes.append(prefix_hash)
        return hashes

    def iterate_spans(self, start: int, stop: int) -> Iterator[TextSpan | Span]:
        """Yields the tokens from `start` to `stop` as runs of text and of embeddings."""
        while start < stop:
            span_index = bisect_right(self._span_starts, start) - 1
            span_start = self._span_starts[span_index] if span_index >= 0 else 0
            if span_index >= 0 and start < span_start + len(self._spans[span_index].rows):
                span = self._spans[span_index].slice_tokens(start - span_start, stop - span_start)
                yield span
                start += len(span.rows)
            else:
                text_stop = min([stop, *self._span_starts[span_index + 1 : span_index + 2]])
                yield TextSpan(self._get_text_position(start, span_index), self.token_ids[start:text_stop])
                start = text_stop

    def materialize_span(self, span: TextSpan | Span) -> Span:
        if isinstance(span, Span):
            return span
        return Span(
            span.base,
            Embeddings.wrap_unchecked(self._table.look_up(span.token_ids), np.array(span.token_ids, np.int64)),
        )

    def _get_text_position(self, token_index: int, previous_span_index: int) -> int:
        """Returns a text token's RoPE position, which differs from its index after an image with M-RoPE positions."""
        if previous_span_index < 0:
            return token_index
        span = self._spans[previous_span_index]
        return span.end + token_index - self._span_starts[previous_span_index] - len(span.rows)


def count_embedding_bytes(embeddings: Embeddings) -> int:
    return embeddings.rows.nbytes + (0 if embeddings.extras is None else embeddings.extras.nbytes)


def _compute_digests(embeddings: Floats, extras: Floats | None) -> list[bytes]:
    digests = []
    for index, embedding in enumerate(embeddings):
        digest = sha256(embedding.tobytes())
        if extras is not None and extras[index].any():
            digest.update(extras[index].tobytes())
        digests.append(digest.digest())
    return digests
