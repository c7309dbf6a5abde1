"""Constrained decoding with llguidance."""

from __future__ import annotations

import copy
import re
import threading
import weakref
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgeinfer.common.concurrency import FairRLock, ThreadPool
from edgeinfer.common.errors import InputError, UnsupportedError
from edgeinfer.structured.chat_format import get_chat_format

if TYPE_CHECKING:
    from edgeinfer.checkpoint import Tokenizer

# For each byte of a token bitmask, the upper limit of each of its eight logits.
_MASK_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_LOGIT_LIMITS = np.where(_MASK_BITS, np.inf, -np.inf).astype(np.float32)
MAX_FORCED_BYTES = 4096
_COMPILER_STACK_BYTES = 64 * 2**20
_MAX_ERROR_LENGTH = 300
# The parts of an llguidance error that refer to the generated grammar, which the user never sees.
_GRAMMAR_LOCATIONS = re.compile(
    r"^at \d+\(\d+\): |failed to compile JSON schema: |\n *\d+ \| (?s:.*)|\^+$|<non-verbose/>|Enable .*", re.MULTILINE
)

_VOCABULARIES: weakref.WeakKeyDictionary[Tokenizer, GrammarVocabulary] = weakref.WeakKeyDictionary()
_VOCABULARY_LOCK = FairRLock()
_STACK_SIZE_LOCK = FairRLock()


def import_llguidance() -> ModuleType:
    try:
        import llguidance
    except ImportError:
        raise UnsupportedError(
            "schemas and required tool calls need llguidance, which is not installed",
            hint="pip install llguidance",
        ) from None
    return llguidance


def get_vocabulary(tokenizer: Tokenizer, vocab_size: int, stop_ids: frozenset[int]) -> GrammarVocabulary:
    """Builds the vocabulary on first use, and caches it for the lifetime of `tokenizer`."""
    with _VOCABULARY_LOCK:
        vocabulary = _VOCABULARIES.get(tokenizer)
        if vocabulary is None or (vocabulary.size, vocabulary.stop_ids) != (vocab_size, stop_ids):
            vocabulary = _VOCABULARIES[tokenizer] = GrammarVocabulary(tokenizer, vocab_size, stop_ids)
        return vocabulary


class GrammarVocabulary:
    """The bytes of each of a model's `size` tokens. Control, stop and padding tokens have none, so they never match."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: frozenset[int]) -> None:
        llguidance = import_llguidance()
        self._tokenizer: Tokenizer = weakref.proxy(tokenizer)
        self.size = size
        self.stop_ids = stop_ids
        self.valid_stop_ids = [token for token in stop_ids if 0 <= token < size]
        self.stop_texts = [tokenizer.decode([token], skip_special_tokens=False) for token in self.valid_stop_ids]
        self._marker_ids = get_chat_format(tokenizer).marker_ids
        # llguidance hides `adapter` from the garbage collector, so a strong reference back to self would leak.
        adapter = _TokenizerAdapter(weakref.proxy(self), list(map(self._get_token_bytes, range(size))))
        self.ll_tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(adapter))
        adapter.tokens.clear()
        # SentencePiece prepends a space to a text, and decoding drops it.
        probe_ids = tokenizer.encode("a", add_special_tokens=False)
        self.has_leading_space = b" " in b"".join(map(self._get_token_bytes, probe_ids))

    def _get_token_bytes(self, token: int) -> bytes:
        if token in self.stop_ids or token >= self.size:
            return b""
        return self._tokenizer.token_bytes(token, skip_special_tokens=token not in self._marker_ids)

    def encode(self, text: str) -> list[int]:
        """Returns the model's tokens for `text` in the middle of a completion, where no space is prepended."""
        for prefix in ("", "\n"):
            token_ids = self._tokenizer.encode(prefix + text, add_special_tokens=False)
            pieces = list(map(self._get_token_bytes, token_ids))
            for start in range(3 if prefix else 1):
                if all(pieces[start:]) and b"".join(pieces[start:]) == text.encode():
                    return token_ids[start:]
        return list(self.ll_tokenizer.greedy_tokenize(text))


class _TokenizerAdapter:
    """The tokenizer interface of llguidance, which appends an EOS token of its own to `tokens`."""

    eos_token_id = None
    bos_token_id = None

    def __init__(self, vocabulary: GrammarVocabulary, tokens: list[bytes]) -> None:
        self._vocabulary = vocabulary
        self.tokens = tokens

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError  # llguidance probes with bytes, and passes str after this error.
        return self._vocabulary.encode(text)


def _compile_grammar(vocabulary: GrammarVocabulary, grammar: str) -> Any:
    """Runs on a thread with a large stack, because the compiler recurses through references."""
    llguidance = import_llguidance()
    limits = llguidance.LLParserLimits(verbose_errors=False)
    with ThreadPool(1) as pool, _STACK_SIZE_LOCK:
        previous_stack_size = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            future = pool.submit(llguidance.LLMatcher, vocabulary.ll_tokenizer, grammar, log_level=0, limits=limits)
        finally:
            threading.stack_size(previous_stack_size)
    return future.result()


class GrammarMatcher:
    """The state of one completion in a grammar. `label` names the option behind the grammar in error messages."""

    def __init__(self, vocabulary: GrammarVocabulary, grammar: str, label: str) -> None:
        self._vocabulary = vocabulary
        self._label = label
        self._matcher = _compile_grammar(vocabulary, grammar)
        self._compute_bitmask()  # A grammar that allows no text fails only here.

    def fork_after(self, text: str) -> GrammarMatcher | None:
        """Returns a copy that has consumed `text`, or None if the grammar rejects `text` or ends with it."""
        token_ids = self._vocabulary.encode(text)
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        is_consumed = fork._matcher.try_consume_tokens(token_ids) == len(token_ids)
        return fork if is_consumed and not fork._matcher.is_stopped() else None

    def mask_logits(self, logits: NDArray[np.float32]) -> None:
        """Sets the logits of the tokens that the grammar does not allow next to minus infinity."""
        limits = _LOGIT_LIMITS.take(self._compute_bitmask(), axis=0).ravel()[: len(logits)]
        if self._matcher.is_accepting():
            limits[self._vocabulary.valid_stop_ids] = np.inf
        np.minimum(logits, limits, out=logits)
        if logits.max() == -np.inf:
            raise InputError(
                f"every token that {self._label} allows next is banned by logit_bias or missing from the vocabulary",
                hint=f"remove the bans, or loosen {self._label}",
            )

    def consume_token(self, token: int) -> bool:
        """Advances past `token`, and returns whether the grammar is complete, so that no token can follow."""
        if token in self._vocabulary.stop_ids:
            return True
        self._matcher.consume_token(token)
        self._raise_if_failed()
        return bool(self._matcher.is_stopped())

    def get_forced_tokens(self) -> list[int]:
        """Returns the tokens of the text that must come next. The last may still merge with the text after it."""
        text = self._matcher.compute_ff_bytes().decode(errors="ignore")
        return self._vocabulary.encode(text) if text else []

    def _compute_bitmask(self) -> NDArray[np.uint8]:
        if len(self._matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:  # Every step would tokenize them again.
            raise InputError(
                f"{self._label} forces more than {MAX_FORCED_BYTES} consecutive bytes", hint="shorten its constants"
            )
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_if_failed()
        return bitmask

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(_GRAMMAR_LOCATIONS.sub("", self._matcher.get_error()).split())[:_MAX_ERROR_LENGTH]
            cause = "it allows no value" if cause.startswith("NoExtension") else cause
            raise InputError(f"{self._label} cannot be enforced ({cause})", hint="correct or simplify it")
