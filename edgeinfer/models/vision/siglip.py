"""SigLIP's vision tower, which SmolVLM and MiniCPM-V share."""

from dataclasses import dataclass

from edgeinfer.checkpoint import Config
from edgeinfer.ir.program import Floats, Program
from edgeinfer.models.blocks import LayerNorm, list_layers, read_activation, read_epsilon
from edgeinfer.models.builder import MAX_WIDTH, Builder
from edgeinfer.models.vision.blocks import attend, embed_patches, mlp, read_heads


@dataclass(frozen=True)
class Siglip:
    program: Program  # inputs: "positions", "patches" and "spans"
    positions: Floats  # (side, side, width)

    @property
    def width(self) -> int:
        return self.program.outputs["hidden_states"].width


def siglip(b: Builder, config: Config, prefix: str, patch_size: int, *, drop_last: bool = False) -> Siglip:
    config.require_values(num_channels=3)
    width, intermediate_size = (config.get_size(key, limit=MAX_WIDTH) for key in ("hidden_size", "intermediate_size"))
    side = config.get_size("image_size", limit=256 * patch_size) // patch_size
    norm = LayerNorm(b, read_epsilon(config, "layer_norm_eps", 1e-6))
    heads = read_heads(config, "num_attention_heads", width)
    function = read_activation(config, default="gelu_pytorch_tanh")

    positions = b.input("positions", width)
    x = embed_patches(b, f"{prefix}.embeddings.patch_embedding", width, patch_size, bias=True, addend=positions)
    spans = b.input("spans", 2)
    for layer in list_layers(config, f"{prefix}.encoder.layers")[: -1 if drop_last else None]:
        name = f"{layer}.self_attn"
        h = norm(x, f"{layer}.layer_norm1")
        # The key bias is omitted: it shifts all of a query's scores equally, and softmax is shift-invariant.
        q, k, v = (b.linear(h, f"{name}.{item}_proj", width, bias=item != "k") for item in "qkv")
        x = b.linear(attend(b, name, q, k, v, spans, heads.size), f"{name}.out_proj", width, bias=True, addend=x)
        h = norm(x, f"{layer}.layer_norm2")
        x = mlp(b, h, (f"{layer}.mlp.fc1", f"{layer}.mlp.fc2"), intermediate_size, function, width, residual=x)
    program = b.program(hidden_states=norm(x, f"{prefix}.post_layernorm"))
    table = b.vector(f"{prefix}.embeddings.position_embedding.weight", side * side, width)
    return Siglip(program, table.reshape(side, side, width))
