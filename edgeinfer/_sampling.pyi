import numpy as np
from numpy.typing import NDArray

class Workspace:
    """Scratch memory for one thread's passes over up to `size` logits, of which at least one must be finite."""

    def __init__(self, size: int) -> None: ...
    def select_top_k(self, logits: NDArray[np.float32], ids: NDArray[np.int32], values: NDArray[np.float32]) -> None:
        """Fills `ids` and `values` with the largest logits, in descending order. The lower id wins a tie."""

    def compute_weights(self, logits: NDArray[np.float32], temperature: float, top_p: float, min_p: float) -> float:
        """Converts `logits` in place to unnormalized probabilities whose maximum is 1. Returns their sum.

        Those that top-p and then min-p remove become zero. Equal logits are kept or removed together.
        """

def search_cumulative(weights: NDArray[np.float32], mass: float) -> int:
    """Returns the first index at which the cumulative sum exceeds `mass`. Its weight is never zero."""

class Penalties:
    """A sparse set of logit adjustments, whose cost does not depend on the vocabulary size."""

    def __init__(self, vocab_size: int, repetition: float, presence: float, frequency: float) -> None: ...
    def __len__(self) -> int:
        """Returns the number of distinct tokens that `apply` adjusts."""

    def set_bias(self, token: int, bias: float) -> None: ...
    def add_prompt_token(self, token: int) -> None:
        """Records a token for the repetition penalty only."""

    def add_output_token(self, token: int) -> None:
        """Records a generated token for all penalties."""

    def apply(self, logits: NDArray[np.float32]) -> None:
        """Applies the biases, the repetition penalty, and the presence and frequency penalties, in that order."""
