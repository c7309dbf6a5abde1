"""Detects embeddings that are scaled, transposed or empty, for `EmbeddingsWarning` and for `verify`.

Magnitude alone proves little: image features can be a hundred times larger than token embeddings. But a row that has
the direction of a token embedding must have its magnitude too, and nearly every prompt contains text.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from edgeinfer.common.errors import EmbeddingsWarning
from edgeinfer.embeddings import NO_ID, Embeddings
from edgeinfer.inputs.prepared import InputEncoder
from edgeinfer.models.info import ModelInfo

# An int4 table keeps a cosine of 0.995 to the checkpoint's, and SmolVLM's keeps 0.997 to SmolLM2's, its base model.
_MATCH_COSINE = 0.98
_IDENTICAL_COSINE = 0.999
_SCALE_TOLERANCE = 1.25
# Limits on a row's RMS over that of the median token. A soft prompt inside a message may be much smaller than text.
_MAX_RELATIVE_RMS = 1e4
_MIN_RELATIVE_RMS_OF_PROMPT = 1 / 16
_MIN_RELATIVE_RMS_OF_PART = 1 / 500
_MIN_SIGN_CORRELATION = 0.15

_SKETCH_CHANNELS = 64
_CHUNK_ROWS = 256
_PROBE_ROWS = 16
# BPE vocabularies start with their most frequent tokens, and special tokens come first or last.
_SAMPLED_FIRST_TOKENS = 2048
_SAMPLED_LAST_TOKENS = 512
_SAMPLED_OTHER_TOKENS = 512

_sampled_indices: WeakKeyDictionary[ModelInfo, TokenIndex] = WeakKeyDictionary()


class TokenMatches(NamedTuple):
    """One entry for each row that has the direction of a token embedding."""

    scales: NDArray[np.float64]  # the row's RMS over the token's
    cosines: NDArray[np.float64]


class TokenIndex:
    """A nearest-neighbor index over some token embeddings. It stores only a few channels of each."""

    def __init__(self, token_ids: NDArray[np.int64], encoder: InputEncoder) -> None:
        sketches, rms_values = [], []
        for start in range(0, len(token_ids), _CHUNK_ROWS):
            rows = encoder.embed(token_ids[start : start + _CHUNK_ROWS])
            sketches.append(_compute_sketches(rows))
            rms_values.append(compute_rms(rows))
        self._token_ids = token_ids
        self._sketches = np.ascontiguousarray(np.concatenate(sketches).T)
        rms = np.concatenate(rms_values)
        is_nonzero = rms > 0  # zero rows may pad the vocabulary
        self.median_rms = float(np.median(rms[is_nonzero])) if is_nonzero.any() else 1.0

    def match_rows(
        self, rows: NDArray[np.float32], encoder: InputEncoder, known_ids: NDArray[np.int64] | None = None
    ) -> TokenMatches:
        """Compares each row with its token in `known_ids`, or else with the nearest token of the index."""
        token_ids = np.full(len(rows), NO_ID, np.int64) if known_ids is None else known_ids.copy()
        unknown = np.flatnonzero(token_ids == NO_ID)
        for start in range(0, len(unknown), _PROBE_ROWS):
            indices = unknown[start : start + _PROBE_ROWS]
            similarities = _compute_sketches(rows[indices]) @ self._sketches
            is_near = similarities.max(axis=1) > 0.9  # a loose filter, which saves reads of the embedding table
            token_ids[indices] = np.where(is_near, self._token_ids[similarities.argmax(axis=1)], NO_ID)
        has_candidate = token_ids != NO_ID
        if not has_candidate.any():
            return TokenMatches(np.empty(0), np.empty(0))
        rows = rows[has_candidate]
        tokens = encoder.embed(token_ids[has_candidate])
        row_rms, token_rms = compute_rms(rows), compute_rms(tokens)
        with np.errstate(invalid="ignore", divide="ignore"):  # a zero row gives NaN, and matches nothing
            cosines = np.einsum("ij,ij->i", rows, tokens, dtype=np.float64) / (rows.shape[1] * row_rms * token_rms)
        is_match = cosines > _MATCH_COSINE
        return TokenMatches(row_rms[is_match] / token_rms[is_match], cosines[is_match])


def warn_about_embeddings(
    parts: Iterable[Embeddings], info: ModelInfo, encoder: InputEncoder, *, is_whole_prompt: bool
) -> None:
    """Issues at most one `EmbeddingsWarning` for a prompt's user-supplied `parts`, at the line of the user's call.

    To be cheap, this compares a few rows of each part with a sample of the embedding table.
    """
    min_relative_rms = _MIN_RELATIVE_RMS_OF_PROMPT if is_whole_prompt else _MIN_RELATIVE_RMS_OF_PART
    for part in parts:
        index = _get_sampled_index(info, encoder)
        probes = _choose_probe_indices(len(part))
        matches = index.match_rows(part.rows[probes], encoder, part.ids[probes])
        for defect in _find_defects(part, matches, index, info, encoder, min_relative_rms):
            _warn_at_caller(defect)
            return


def describe_defects(embeddings: Embeddings, info: ModelInfo, encoder: InputEncoder, *, is_int4: bool) -> list[str]:
    """Returns a message for each defect, after comparing every row with the whole embedding table.

    `is_int4` means that the table is too coarse to tell this model's tokens from those of a fine-tune.
    """
    index = TokenIndex(np.arange(info.vocab_size, dtype=np.int64), encoder)
    matches = index.match_rows(embeddings.rows, encoder)
    defects = list(_find_defects(embeddings, matches, index, info, encoder, _MIN_RELATIVE_RMS_OF_PROMPT))
    if matches.cosines.size:
        cosine = np.median(matches.cosines)
        if cosine < _IDENTICAL_COSINE and not is_int4:
            defects.append(
                f"{matches.cosines.size} rows are close to this model's token embeddings but not equal (cosine "
                f"{cosine:.4f}); they may be from another model of its series, such as its base, so use this one's"
            )
    elif not defects:
        defects.append(
            f"no row is a token of this model (their RMS is {np.median(compute_rms(embeddings.rows)):.3g}, and its "
            f"tokens' is {index.median_rms:.3g}); if the prompt has text or a chat template, its embeddings are from "
            "another model or were read with the wrong dtype"
        )
    return defects


def compute_rms(rows: NDArray[np.float32]) -> NDArray[np.float64]:
    """Returns each row's root mean square, computed in float64 so that it cannot overflow."""
    rms: NDArray[np.float64] = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64) / rows.shape[1])
    return rms


def _find_defects(
    embeddings: Embeddings,
    matches: TokenMatches,
    index: TokenIndex,
    info: ModelInfo,
    encoder: InputEncoder,
    min_relative_rms: float,
) -> Iterator[str]:
    """Yields a message for each defect, starting with the one that best explains the others."""
    rows = embeddings.rows
    rms = compute_rms(rows)
    if not rms.any():
        yield "the embeddings are all zeros; check that the encoder ran, and that its output was copied"
        return
    is_too_large = rms > _MAX_RELATIVE_RMS * index.median_rms
    if matches.scales.size:
        scale = float(np.median(matches.scales))
        if not 1 / _SCALE_TOLERANCE < scale < _SCALE_TOLERANCE:
            yield _describe_scale(scale, info)
    elif _is_transposed(rows, index, encoder):
        yield "the embeddings look transposed; pass the shape (tokens, hidden_size), and transpose rather than reshape"
    elif rms.max() < min_relative_rms * index.median_rms:
        yield (
            f"the embeddings have an RMS of at most {rms.max():.3g}, and this model's tokens have "
            f"{index.median_rms:.3g}; they look scaled down, so {_get_scale_hint(info)}"
        )
    has_no_id = embeddings.ids == NO_ID  # a token's own embedding may be zero, or repeated
    is_zero = (rms == 0) & has_no_id
    if is_zero.any():
        yield (
            f"{_describe_rows(is_zero)} are all zeros; pass attention_mask for padding, and check that every image "
            "placeholder was filled"
        )
    if len(rows) > 1 and has_no_id.all() and (rms == rms[0]).all() and (rows == rows[0]).all():
        yield "every row is the same in the embeddings; check that each token's embedding was copied to its own index"
    if is_too_large.any():
        yield (
            f"{_describe_rows(is_too_large)} reach an RMS of {rms.max():.3g}, and this model's tokens have "
            f"{index.median_rms:.3g}; check the encoder for overflow, and the dtype that its output is read with"
        )


def _describe_rows(is_selected: NDArray[np.bool_]) -> str:
    return f"{is_selected.sum()} of {len(is_selected)} embedding rows, starting at row {is_selected.argmax()},"


def _describe_scale(scale: float, info: ModelInfo) -> str:
    cause = "scaled twice, or by a factor that this model does not use" if scale > 1 else "scaled down, or not at all"
    hint = _get_scale_hint(info)
    return f"the text rows are this model's token embeddings times {scale:.3g}; they were {cause}, so {hint}"


def _get_scale_hint(info: ModelInfo) -> str:
    if info.embedding_scale == 1:
        return "pass them as Model.embed returns them"
    return f"multiply the embedding table's rows by {info.embedding_scale:.3g} exactly once, as Model.embed does"


def _is_transposed(rows: NDArray[np.float32], index: TokenIndex, encoder: InputEncoder) -> bool:
    """Tests whether `rows` are a transposed square matrix, or were reshaped in place of being transposed."""
    token_count, hidden_size = rows.shape
    if token_count == 1:
        return False
    # Adjacent tokens are correlated and adjacent channels are not. Transposition reverses that, for images too.
    signs = np.sign(rows[: 2 * _PROBE_ROWS])
    channel_correlation = np.mean(signs[:, 1:] * signs[:, :-1])
    token_correlation = np.mean(signs[1:] * signs[:-1])
    noise_limit = 8 / np.sqrt(signs[1:].size)
    if channel_correlation - abs(token_correlation) > max(_MIN_SIGN_CORRELATION, noise_limit):
        return True
    # Otherwise undo `rows.T.reshape(shape)` and `rows.reshape(shape[::-1]).T`, and look for tokens.
    probes = _choose_probe_indices(token_count)
    flat_indices = probes[:, None] * hidden_size + np.arange(hidden_size)
    restored = [
        rows.reshape(hidden_size, token_count).T[probes],
        rows[flat_indices % token_count, flat_indices // token_count],
    ]
    return bool(index.match_rows(np.concatenate(restored), encoder).scales.size)


def _choose_probe_indices(row_count: int) -> NDArray[np.intp]:
    """Returns indices at both ends, where a chat template puts its tokens, and evenly spaced ones between them."""
    if row_count <= _PROBE_ROWS:
        return np.arange(row_count)
    edge = _PROBE_ROWS // 4
    middle = np.linspace(edge, row_count - edge - 1, _PROBE_ROWS - 2 * edge).astype(np.intp)
    return np.concatenate([np.arange(edge), middle, np.arange(row_count - edge, row_count)])


def _compute_sketches(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Returns evenly spaced channels of each row, scaled to unit length. A zero or non-finite row gives zeros."""
    channels = rows[:, :: max(rows.shape[1] // _SKETCH_CHANNELS, 1)]
    norms = compute_rms(channels)[:, None] * channels.shape[1] ** 0.5
    sketches = np.zeros(channels.shape, np.float32)
    np.divide(channels, norms, out=sketches, where=np.isfinite(norms) & (norms > 0))
    return sketches


def _get_sampled_index(info: ModelInfo, encoder: InputEncoder) -> TokenIndex:
    """Builds the model's index on first use."""
    index = _sampled_indices.get(info)
    if index is None:
        all_ids = np.arange(info.vocab_size, dtype=np.int64)
        stride = max(info.vocab_size // _SAMPLED_OTHER_TOKENS, 1)
        sample = [all_ids[:_SAMPLED_FIRST_TOKENS], all_ids[-_SAMPLED_LAST_TOKENS:], all_ids[::stride]]
        index = _sampled_indices[info] = TokenIndex(np.unique(np.concatenate(sample)), encoder)
    return index


def _warn_at_caller(message: str) -> None:
    """Attributes the warning to the innermost frame outside this package."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == "edgeinfer":
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    # Without a registry, Python's default filter cannot hide the next bad prompt from the same line.
    warnings.warn_explicit(message, EmbeddingsWarning, frame.f_code.co_filename, frame.f_lineno, module, registry=None)
