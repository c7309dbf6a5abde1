"""Gemma 3: Gemma 2 with Q/K norms instead of the soft cap, and separate RoPE tables for sliding-window layers."""

from edgeinfer.checkpoint import Config
from edgeinfer.ir.program import Op
from edgeinfer.models.attention import attend, read_windows
from edgeinfer.models.blocks import read_text_config
from edgeinfer.models.builder import Builder, Decoder
from edgeinfer.models.gemma2 import DEFAULTS, build_sandwich_decoder, read_heads, read_norm
from edgeinfer.models.rope import Rotary, read_base, read_rotary


def gemma3(b: Builder, config: Config) -> Decoder:
    """The language model of a multimodal checkpoint."""
    b.ignore_tensors("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector.")
    if b.has("model.language_model.norm.weight"):
        return gemma3_text(b, read_text_config(config, tied=True), "model.language_model")
    return gemma3_text(b, read_text_config(config, tied=True), "language_model.model", "language_model.lm_head")


def gemma3_text(b: Builder, config: Config, prefix: str = "model", head: str = "lm_head") -> Decoder:
    config = config.with_defaults(**DEFAULTS, max_position_embeddings=131072, vocab_size=262208, rope_theta=1e6)
    config.require_values(attn_logit_softcapping=None)
    (heads, scale) = read_heads(config)
    norm = read_norm(b, config)
    period = config.get_size("sliding_window_pattern", 6)
    windows = read_windows(config, lambda index: (index + 1) % period > 0)
    far, near = _read_rotaries(config, heads.size)

    def emit_attention(name: str, index: int, q: Op, k: Op, v: Op) -> Op:
        q, k = norm(q, f"{name}.q_norm", heads.size), norm(k, f"{name}.k_norm", heads.size)
        return attend(b, name, q, k, v, heads, near if windows[index] else far, windows[index], scale=scale)

    return build_sandwich_decoder(b, config, prefix, head, heads, emit_attention)


def _read_rotaries(config: Config, size: int) -> tuple[Rotary, Rotary]:
    """Returns the RoPE of full-attention layers and of sliding-window layers. Newer configs have a section each."""
    rules = config.get_section("rope_parameters")
    far = config.get_section("rope_scaling").with_defaults(**rules.get_section("full_attention").as_dict())
    near = rules.get_section("sliding_attention").with_defaults(rope_theta=read_base(config, "rope_local_base_freq"))
    return read_rotary(config, size, far), read_rotary(config, size, near)
