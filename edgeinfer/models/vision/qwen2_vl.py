"""Qwen2-VL: the whole image near its native resolution, with 2D RoPE and a patch merger."""

import math
from collections.abc import Callable

import numpy as np

from edgeinfer.checkpoint import Config
from edgeinfer.common.errors import InputError
from edgeinfer.ir.program import Floats, Op, Program, Rope
from edgeinfer.media.images import EncodedImage
from edgeinfer.media.resize import BICUBIC, Pixels
from edgeinfer.models.attention import Heads, project_fused_qkv
from edgeinfer.models.blocks import LayerNorm, list_layers, read_activation
from edgeinfer.models.builder import MAX_WIDTH, Builder
from edgeinfer.models.rope import compute_frequencies, read_base, read_rule
from edgeinfer.models.vision.base import Encoder, Features, ImageLayout, Run, VisionModel
from edgeinfer.models.vision.blocks import MAX_PATCH_SIZE, attend, embed_patches, make_full_spans, mlp, read_heads
from edgeinfer.models.vision.pixels import Patcher, Patches, Size, TileSpec, read_resample

# The checkpoints allow 13 to 17 megapixels, which would take a small machine hours. This is their processor's default.
DEFAULT_PIXELS = 1280 * 28 * 28
EPSILON = 1e-6
_MAX_RATIO = 200


class Qwen2Vl(VisionModel):
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    image_token = "<|image_pad|>"
    prefixes = ("visual.", "model.visual.")

    _defaults = Config({"depth": 32, "embed_dim": 1280, "hidden_size": 3584, "patch_size": 14}, "")
    _width_key = "embed_dim"
    _mean = (0.48145466, 0.4578275, 0.40821073)
    _std = (0.26862954, 0.26130258, 0.27577711)

    def __init__(self, config: Config, settings: Config) -> None:
        self.tower = tower = config.get_section("vision_config").with_defaults(num_heads=16, **self._defaults.as_dict())
        tower.require_values(in_channels=3, in_chans=3)
        self.patch_size = tower.get_size("patch_size", limit=MAX_PATCH_SIZE)
        self.resample = read_resample(settings, BICUBIC)
        self.width = tower.get_size(self._width_key, limit=MAX_WIDTH)
        self.merge = tower.get_size("spatial_merge_size", 2)
        self.heads = read_heads(tower, "num_heads", self.width, 4)
        self.patcher = Patcher.read(settings, self.patch_size, self._mean, self._std)
        self._frequencies = compute_frequencies(read_base(read_rule(tower), "rope_theta"), self.heads.size // 2)
        settings.require_values(merge_size=self.merge)

        def pixels(key: str, edge: str, default: int) -> int:
            size = settings.get_section("size")
            return settings.get_size(
                key, size.get_size(edge, size.get_size(key, default, limit=2**40), limit=2**40), limit=2**40
            )

        self._min_pixels = pixels("min_pixels", "shortest_edge", 56 * 56)
        self._max_pixels = min(pixels("max_pixels", "longest_edge", DEFAULT_PIXELS), DEFAULT_PIXELS)

    def plan_layout(self, size: Size, split: bool, max_pixels: int | None) -> ImageLayout:
        if max(size) > _MAX_RATIO * min(size):
            raise InputError(
                f"this model takes no image that is over {_MAX_RATIO} times as long as it is wide", hint="crop it"
            )
        unit = self.patch_size * self.merge
        upper_limit = max_pixels or self._max_pixels
        grid = Size(*(round(item / unit) for item in size))
        lower_limit = min(self._min_pixels, upper_limit)
        if grid.area * unit**2 > upper_limit:
            grid = Size(*(max(1, math.floor(item / math.sqrt(size.area / upper_limit) / unit)) for item in size))
        elif grid.area * unit**2 < lower_limit:
            grid = Size(*(math.ceil(item * math.sqrt(lower_limit / size.area) / unit) for item in size))
        return ImageLayout((TileSpec((Size(grid.width * unit, grid.height * unit),)),), grid.area, grid=grid)

    def plan_encoded_image(self, image: EncodedImage) -> ImageLayout:
        if image.grid is None or image.tiles:
            raise InputError(
                f"this model places an image's {len(image.rows)} rows on one grid, without tiles",
                hint=f"add 'grid': (height, "
                f"width) to the part, which is image_grid_thw's last two values, each divided by {self.merge}",
            )
        return ImageLayout((), len(image.rows), grid=Size(*image.grid[::-1]))

    def get_delimiters(self, layout: ImageLayout, index: int) -> list[str]:
        return self.placeholder.split(self.image_token)

    def build_encoder(self, b: Builder) -> Encoder:
        prefix = self.find_prefix(b)
        norm = LayerNorm(b, EPSILON)
        function = read_activation(self.tower, default="quick_gelu")
        intermediate_size = int(self.width * self.tower.get_number("mlp_ratio", 4))
        x = self.embed(b, prefix, bias=False)
        attention = self.build_attention(b)
        spans = b.input("spans", 2)
        for layer in list_layers(self.tower, f"{prefix}.blocks", "depth"):
            x = attention(norm(x, f"{layer}.norm1"), f"{layer}.attn", spans, x)
            h = norm(x, f"{layer}.norm2")
            x = mlp(b, h, (f"{layer}.mlp.fc1", f"{layer}.mlp.fc2"), intermediate_size, function, self.width, residual=x)
        tower = b.program(hidden_states=norm(x, f"{prefix}.merger.ln_q"))
        merger = self.build_merger(b, prefix, self.tower.get_size("hidden_size"))

        def encode(tile: Pixels, run: Run) -> Features:
            patches = Patches.from_tile(tile, self.patch_size, self.merge)
            x = run(tower, self.make_tower_inputs(tile, patches))["hidden_states"]
            return Features(run(merger, {"merged": self.merge_patches(x)})["embeddings"])

        return Encoder([tower, merger], encode)

    # Qwen2.5-VL and Qwen3-VL share the methods below.

    @staticmethod
    def find_prefix(b: Builder) -> str:
        return "model.visual" if b.has("model.visual.blocks.0.norm1.weight") else "visual"

    def embed(self, b: Builder, prefix: str, *, bias: bool, addend: Op | None = None) -> Op:
        name = f"{prefix}.patch_embed.proj"
        frames = self.tower.get_size("temporal_patch_size", 2)
        return embed_patches(b, name, self.width, self.patch_size, frames=frames, bias=bias, addend=addend)

    def build_attention(self, b: Builder) -> Callable[[Op, str, Op, Op], Op]:
        """Declares the RoPE table inputs, and returns a function that emits an attention block."""
        heads: Heads = self.heads
        cos, sin = b.input("cos", heads.size // 2), b.input("sin", heads.size // 2)

        def block(x: Op, name: str, spans: Op, residual: Op) -> Op:
            q, k, v = project_fused_qkv(b, x, f"{name}.qkv", heads.get_qkv_rows(), bias=True)
            q, k = (b.emit(Rope(f"{item.label}.rope", x.width, item, cos, sin, heads.size)) for item in (q, k))
            attention_output = attend(b, name, q, k, v, spans, heads.size)
            return b.linear(attention_output, f"{name}.proj", x.width, bias=True, addend=residual)

        return block

    def make_tower_inputs(self, tile: Pixels, patches: Patches) -> dict[str, Floats]:
        """Returns the inputs common to all generations. Half of the RoPE pairs encode a patch's y, and half its x."""
        angles = np.arange(max(patches.grid), dtype=np.float32)[:, None] * self._frequencies
        coordinates = np.stack([patches.y, patches.x], axis=1)
        return {
            "patches": self.patcher(tile, patches),
            "cos": np.cos(angles)[coordinates].reshape(len(patches), -1),
            "sin": np.sin(angles)[coordinates].reshape(len(patches), -1),
            "spans": make_full_spans(len(patches)),
        }

    def build_merger(self, b: Builder, prefix: str, width: int) -> Program:
        x = b.input("merged", self.width * self.merge**2)
        return b.program(
            embeddings=mlp(b, x, (f"{prefix}.merger.mlp.0", f"{prefix}.merger.mlp.2"), x.width, "gelu", width)
        )

    def merge_patches(self, x: Floats) -> Floats:
        return x.reshape(-1, self.width * self.merge**2)
