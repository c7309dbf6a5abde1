"""Qwen3-VL and Qwen3.5: Qwen2-VL's encoder plus learned positions. DeepStack also merges some inner layers."""

import math

import numpy as np

from edgeinfer.checkpoint import Config
from edgeinfer.ir.program import Floats, Op
from edgeinfer.media.resize import Pixels
from edgeinfer.models.blocks import LayerNorm, list_layers, read_activation
from edgeinfer.models.builder import MAX_WIDTH, Builder
from edgeinfer.models.qwen_vl import read_deepstack_layers
from edgeinfer.models.views import Indices
from edgeinfer.models.vision.base import Encoder, Features, Run
from edgeinfer.models.vision.blocks import mlp
from edgeinfer.models.vision.pixels import Patches
from edgeinfer.models.vision.qwen2_vl import EPSILON, Qwen2Vl


class Qwen3Vl(Qwen2Vl):
    _defaults = Config({"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}, "")
    _width_key = "hidden_size"
    _mean = _std = (0.5, 0.5, 0.5)

    def __init__(self, config: Config, settings: Config) -> None:
        super().__init__(config, settings)
        self._deepstack_layers = read_deepstack_layers(config)

    def build_encoder(self, b: Builder) -> Encoder:
        config = self.tower
        prefix = self.find_prefix(b)
        norm = LayerNorm(b, EPSILON)
        function = read_activation(config, default="gelu_pytorch_tanh")
        intermediate_size = config.get_size("intermediate_size", limit=MAX_WIDTH)
        side = math.isqrt(config.get_size("num_position_embeddings", 2304, limit=1 << 16))
        table = b.vector(f"{prefix}.pos_embed.weight", side * side, self.width).reshape(side, side, self.width)
        x = self.embed(b, prefix, bias=True, addend=b.input("positions", self.width))
        attention = self.build_attention(b)
        spans = b.input("spans", 2)
        layer_outputs = []
        for layer in list_layers(config, f"{prefix}.blocks", "depth"):
            x = attention(norm(x, f"{layer}.norm1"), f"{layer}.attn", spans, x)
            names = f"{layer}.mlp.linear_fc1", f"{layer}.mlp.linear_fc2"
            x = mlp(b, norm(x, f"{layer}.norm2"), names, intermediate_size, function, self.width, residual=x)
            layer_outputs.append(x)
        if any(index >= len(layer_outputs) for index in self._deepstack_layers) or self._deepstack_layers != sorted(
            set(self._deepstack_layers)
        ):
            raise config.make_invalid_error(
                "deepstack_visual_indexes", f"ascending indices of the {len(layer_outputs)} layers"
            )
        deepstack = {
            f"deepstack.{index}": layer_outputs[layer_index] for index, layer_index in enumerate(self._deepstack_layers)
        }
        tower = b.program(hidden_states=norm(x, f"{prefix}.merger.norm"), **deepstack)

        def build_merger(input_name: str, name: str, *, is_normalized: bool) -> Op:
            x = b.input(input_name, self.width * self.merge**2)
            h = x if is_normalized else norm(x, f"{name}.norm")
            names = f"{name}.linear_fc1", f"{name}.linear_fc2"
            return mlp(b, h, names, x.width, "gelu", config.get_size("out_hidden_size", 3584))

        # Each merger's input has the name of the tower output that it reads.
        outputs = {"embeddings": build_merger("hidden_states", f"{prefix}.merger", is_normalized=True)}
        for index, key in enumerate(deepstack):
            outputs[key] = build_merger(key, f"{prefix}.deepstack_merger_list.{index}", is_normalized=False)
        mergers = b.program(**outputs)

        def encode(tile: Pixels, run: Run) -> Features:
            patches = Patches.from_tile(tile, self.patch_size, self.merge)
            inputs = self.make_tower_inputs(tile, patches) | {"positions": _interpolate_positions(table, patches)}
            features = run(mergers, {name: self.merge_patches(x) for name, x in run(tower, inputs).items()})
            extras = np.stack([features[key] for key in deepstack], axis=1) if deepstack else None
            return Features(features["embeddings"], extras)

        return Encoder([tower, mergers], encode)


def _interpolate_positions(table: Floats, patches: Patches) -> Floats:
    """Returns each patch's position embedding, interpolated bilinearly from a square table with aligned corners."""

    def find_neighbors(count: int) -> tuple[Indices, Indices, Floats]:
        coordinates = np.linspace(0, len(table) - 1, count, dtype=np.float32)
        low = coordinates.astype(np.intp)
        return low, np.minimum(low + 1, len(table) - 1), (coordinates - np.floor(coordinates))[:, None]

    above, below, fractions = find_neighbors(patches.grid.height)
    lines = table[above] + fractions[:, None] * (table[below] - table[above])
    left, right, fractions = find_neighbors(patches.grid.width)
    positions: Floats = lines[patches.y, left[patches.x]] * (1 - fractions[patches.x])
    positions += lines[patches.y, right[patches.x]] * fractions[patches.x]
    return positions
