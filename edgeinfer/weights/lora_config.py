"""The settings in a PEFT adapter_config.json."""

import math
import re

from edgeinfer.checkpoint import Config
from edgeinfer.common.errors import UnsupportedError
from edgeinfer.common.options import format_value

MERGE_HINT = "merge the adapter into its model with PEFT, and load the result"

# The settings that enable a LoRA variant which is not implemented.
_UNSUPPORTED_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
)
# The other values of init_lora_weights, such as PiSSA, modify the base model before training.
_SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_MAX_BACKTRACKING_STEPS = 10**8


def validate_adapter_config(config: Config) -> None:
    unsupported_keys = [key for key in _UNSUPPORTED_VARIANTS if config.get(key)]
    if config.get("peft_type", "LORA") != "LORA":
        unsupported_keys.append("peft_type")
    if config.get("init_lora_weights", True) not in _SUPPORTED_INITIALIZATIONS:
        unsupported_keys.append("init_lora_weights")
    if unsupported_keys:
        key = unsupported_keys[0]
        raise UnsupportedError(
            f"{config.origin}: {key} is {format_value(config.get(key))}, which is not supported", hint=MERGE_HINT
        )


def read_lora_scale(config: Config, module: str, rank: int) -> float:
    """Returns the scale of B A. `rank` comes from the factors' shapes, so `rank_pattern` is not needed."""
    alpha = config.get_number("lora_alpha", 8)
    alpha_by_pattern = config.get_section("alpha_pattern")
    patterns = alpha_by_pattern.keys()
    if any(_bound_backtracking_steps(pattern, len(module)) > _MAX_BACKTRACKING_STEPS for pattern in patterns):
        raise config.make_invalid_error(
            "alpha_pattern", "free of repeated groups and long runs of wildcards, which can hang"
        )
    try:
        matches = [pattern for pattern in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module)]
    except (re.error, OverflowError, RecursionError) as error:
        raise config.make_invalid_error("alpha_pattern", "a map from regular expressions to numbers") from error
    if matches:
        alpha = alpha_by_pattern.get_number(matches[0])
    return alpha / math.sqrt(rank) if config.get_flag("use_rslora", False) else alpha / rank


def find_trained_token_ids(config: Config, module: str) -> object:
    """Returns the unvalidated `trainable_token_indices` of `module`, or None if they are listed for others only."""
    indices = config.get("trainable_token_indices")
    if isinstance(indices, dict):
        return next((ids for name, ids in indices.items() if f".{module}".endswith(f".{name}")), None)
    return indices


def _bound_backtracking_steps(pattern: str, text_length: int) -> float:
    """Returns an upper bound on the match attempts of `re`, which has no timeout."""
    if re.search(r"\)\s*[*+{]|#", pattern):  # a repeated group, or a comment that could hide one
        return math.inf
    repeat_count = sum(map(pattern.count, "*+{"))
    branch_count = math.prod(group.count("|") + 1 for group in pattern.split("("))
    optional_count = pattern.count("?") - pattern.count("(?:")
    return (math.comb(text_length + repeat_count, repeat_count) * branch_count) << optional_count
