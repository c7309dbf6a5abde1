"""RoPE positions of embeddings, and concatenation that preserves them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeinfer.embeddings.container import Embeddings


class Span(NamedTuple):
    """Consecutive embeddings in a sequence. Their own positions are relative to the RoPE position `base`."""

    base: int
    rows: Embeddings

    @property
    def end(self) -> int:
        """The RoPE position of a text token that follows the span."""
        positions = self.rows.positions
        return self.base + (len(self.rows) if positions is None else int(positions.max()) + 1)

    def get_positions(self) -> NDArray[np.int32]:
        """Returns the absolute M-RoPE positions, with the shape (tokens, 3)."""
        if self.rows.positions is None:
            return np.arange(self.base, self.end, dtype=np.int32)[:, None].repeat(3, axis=1)
        return self.rows.positions + np.int32(self.base)

    def slice_tokens(self, start: int, stop: int) -> Span:
        """Returns a view of the tokens [start, stop), with unchanged absolute positions."""
        embeddings = self.rows
        if start <= 0 and stop >= len(embeddings):
            return self
        selection = slice(max(start, 0), stop)
        positions = None if embeddings.positions is None else embeddings.positions[selection]
        extras = None if embeddings.extras is None else embeddings.extras[selection]
        base = self.base + (selection.start if positions is None else 0)
        return Span(
            base, Embeddings.wrap_unchecked(embeddings.rows[selection], embeddings.ids[selection], positions, extras)
        )


def concatenate_embeddings(parts: Sequence[Embeddings]) -> Embeddings:
    """Returns a copy of `parts`, in which the positions of each part continue from the largest one before it."""
    spans: list[Span] = []
    for part in parts:
        spans.append(Span(spans[-1].end if spans else 0, part))
    return concatenate_spans(spans)


def concatenate_spans(spans: Sequence[Span]) -> Embeddings:
    """Returns a copy of the spans' embeddings. Tokens without `extras` get zeros if any span has them."""
    parts = [span.rows for span in spans]
    rows = np.concatenate([part.rows for part in parts])
    positions = None
    if any(part.positions is not None for part in parts):
        positions = np.concatenate([span.get_positions() for span in spans])
    extras = None
    for stop, part in zip(accumulate(map(len, parts)), parts, strict=True):
        if part.extras is not None:
            if extras is None:
                extras = np.zeros((len(rows), *part.extras.shape[1:]), np.float32)
            extras[stop - len(part) : stop] = part.extras
    return Embeddings.wrap_unchecked(rows, np.concatenate([part.ids for part in parts]), positions, extras)
