"""The model metadata that input preparation and decoding need. Reading it never loads weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from edgeinfer.checkpoint import Checkpoint, Config, Tokenizer
from edgeinfer.common.errors import CheckpointError
from edgeinfer.common.options import format_value
from edgeinfer.models.builder import Decoder
from edgeinfer.models.vision.base import VisionModel


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """A model's sizes and token conventions.

    `tokenizer`, `stop_token_ids` and `vision_model` are resolved on access, so that a damaged tokenizer,
    `eos_token_id` or vision config fails only the calls that need it.
    """

    directory: Path
    vocab_size: int
    hidden_size: int
    context_length: int  # the maximum token count of a sequence, as loaded
    position_limit: int  # the exclusive upper bound of RoPE positions
    get_tokenizer: Callable[[], Tokenizer | None]
    get_stop_token_ids: Callable[[], frozenset[int]]
    get_vision_model: Callable[[], VisionModel | None]
    part_separator: str = ""  # joins the content parts of a message
    extras_count: int = 0  # the number of layers that take `Embeddings.extras`
    has_mrope: bool = False  # whether positions have three axes
    embedding_scale: float = 1.0  # multiplies the embedding table's rows, but not user embeddings

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint,
        decoder: Decoder,
        context_length: int,
        get_vision_model: Callable[[], VisionModel | None],
    ) -> ModelInfo:
        return cls(
            directory=checkpoint.directory,
            vocab_size=decoder.embedding_table.n,
            hidden_size=decoder.embedding_table.k,
            context_length=context_length,
            position_limit=max(context_length, decoder.trained_context_length),
            get_tokenizer=lambda: checkpoint.tokenizer,
            get_stop_token_ids=partial(read_stop_token_ids, checkpoint, decoder.config),
            get_vision_model=get_vision_model,
            part_separator=decoder.part_separator,
            extras_count=decoder.extras_count,
            has_mrope=decoder.has_mrope,
            embedding_scale=decoder.embedding_scale,
        )

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None if the checkpoint has no tokenizer."""
        return self.get_tokenizer()

    @property
    def stop_token_ids(self) -> frozenset[int]:
        return self.get_stop_token_ids()

    @property
    def vision_model(self) -> VisionModel | None:
        """None if the model takes no images."""
        return self.get_vision_model()


def read_stop_token_ids(checkpoint: Checkpoint, text_config: Config) -> frozenset[int]:
    """Returns the first `eos_token_id` found in the configs, plus the tokenizer's EOS and the architecture's own.

    The tokenizer's EOS always counts: chat fine-tunes often keep the base model's `eos_token_id` in their configs.
    """
    token_ids: set[int] = set()
    tokenizer = checkpoint.tokenizer
    if tokenizer is not None:
        token_ids.update(tokenizer.stop_ids)
        if tokenizer.eos_id is not None:
            token_ids.add(tokenizer.eos_id)
    for config in (checkpoint.generation_config, text_config, checkpoint.config):
        value = config.get("eos_token_id", None)
        if value in (None, []):
            continue
        configured_ids = value if isinstance(value, list) else [value]
        if any(type(token_id) is not int for token_id in configured_ids):
            raise CheckpointError(
                f"eos_token_id in {checkpoint.directory} is {format_value(value)}",
                hint="set it to a token id or a list of token ids",
            )
        token_ids.update(configured_ids)
        break
    return frozenset(token_ids)
