"""Reads a model's files as published: configs, tensors and tokenizer. No code from a checkpoint is executed."""

from edgeinfer.checkpoint.checkpoint import Checkpoint, open_checkpoint
from edgeinfer.checkpoint.config import Config
from edgeinfer.checkpoint.tensor import Tensor
from edgeinfer.checkpoint.tokenizer.detokenizer import IncrementalDetokenizer
from edgeinfer.checkpoint.tokenizer.tokenizer import Tokenizer

__all__ = ["Checkpoint", "Config", "IncrementalDetokenizer", "Tensor", "Tokenizer", "open_checkpoint"]
