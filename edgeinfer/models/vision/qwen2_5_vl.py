"""Qwen2.5-VL: Qwen2-VL's encoder with RMS norms and gated MLPs, most of whose layers attend within windows."""

import numpy as np

from edgeinfer.checkpoint import Config
from edgeinfer.media.resize import Pixels
from edgeinfer.models.blocks import RmsNorm, gated_mlp, list_layers, read_activation, read_layer_indices
from edgeinfer.models.builder import Builder
from edgeinfer.models.vision.base import Encoder, Features, Run
from edgeinfer.models.vision.blocks import make_group_spans
from edgeinfer.models.vision.pixels import Patches
from edgeinfer.models.vision.qwen2_vl import EPSILON, Qwen2Vl


class Qwen25Vl(Qwen2Vl):
    _defaults = Config({"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "patch_size": 14}, "")
    _width_key = "hidden_size"

    def build_encoder(self, b: Builder) -> Encoder:
        config = self.tower
        prefix = self.find_prefix(b)
        norm = RmsNorm(b, EPSILON)
        function = read_activation(config)
        full_attention_layers = read_layer_indices(config, "fullatt_block_indexes", [7, 15, 23, 31])
        window = config.get_size("window_size", 112) // self.patch_size // self.merge * self.merge  # in patches
        if not window:
            raise config.make_invalid_error("window_size", f"at least {self.patch_size * self.merge} pixels")
        x = self.embed(b, prefix, bias=False)
        attention = self.build_attention(b)
        full_spans = b.input("spans", 2)
        windows = b.input("windows", 2)
        for index, layer in enumerate(list_layers(config, f"{prefix}.blocks", "depth")):
            x = attention(
                norm(x, f"{layer}.norm1"), f"{layer}.attn", full_spans if index in full_attention_layers else windows, x
            )
            x = gated_mlp(b, norm(x, f"{layer}.norm2"), f"{layer}.mlp", config, function, residual=x, bias=True)
        tower = b.program(hidden_states=norm(x, f"{prefix}.merger.ln_q"))
        merger = self.build_merger(b, prefix, config.get_size("out_hidden_size", 3584))

        def encode(tile: Pixels, run: Run) -> Features:
            patches = Patches.from_tile(tile, self.patch_size, self.merge)
            groups = patches.y // window * patches.grid.width + patches.x // window
            order = np.argsort(groups, kind="stable")  # keeps each merged square contiguous
            patches = Patches(patches.grid, patches.y[order], patches.x[order])
            inputs = self.make_tower_inputs(tile, patches) | {"windows": make_group_spans(groups[order])}
            x = run(tower, inputs)["hidden_states"]
            rows = run(merger, {"merged": self.merge_patches(x)})["embeddings"]
            return Features(rows[np.argsort(order[:: self.merge**2])])

        return Encoder([tower, merger], encode)
