"""MiniCPM-V 2.6: an overview and slices of any aspect ratio, through SigLIP and a resampler with learned queries."""

import math

import numpy as np

from edgeinfer.checkpoint import Config
from edgeinfer.common.errors import InputError
from edgeinfer.ir.program import Add, Floats, Linear, Op, Program
from edgeinfer.media.images import EncodedImage
from edgeinfer.media.resize import BICUBIC, Pixels
from edgeinfer.models.blocks import LayerNorm
from edgeinfer.models.builder import MAX_WIDTH, Builder
from edgeinfer.models.rope import compute_frequencies
from edgeinfer.models.views import Indices, Transposed, get_stacked_rows
from edgeinfer.models.vision.base import Encoder, Features, ImageLayout, Run, VisionModel, plan_tiled_embeddings
from edgeinfer.models.vision.blocks import MAX_PATCH_SIZE, attend, make_full_spans
from edgeinfer.models.vision.pixels import Patcher, Patches, Size, TileSpec
from edgeinfer.models.vision.siglip import siglip

_HEAD_SIZE = 128
_MAX_RATIO = 2000  # past 1000 the overview is one patch high, and only grows longer
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 980,
    "patch_size": 14,
}


class MiniCpmV(VisionModel):
    placeholder = "(<image>./</image>)"
    image_token = "<unk>"
    resample = BICUBIC
    image_index_token = "<image_id>"
    prefixes = ("vpm.", "resampler.")

    def __init__(self, config: Config, settings: Config) -> None:
        settings.require_values(slice_mode=True)
        self._config = config
        self._tower = config.get_section("vision_config").with_defaults(**_DEFAULTS)
        self.patch_size = self._tower.get_size("patch_size", limit=MAX_PATCH_SIZE)
        self._patcher = Patcher.read(settings, self.patch_size, [0.5] * 3, [0.5] * 3, "norm")
        self._side = settings.get_size("scale_resolution", config.get_size("image_size", 448), limit=4096)
        self._max_slices = settings.get_size("max_slice_nums", 9, limit=256)
        self._numbered = settings.get_flag("use_image_id", config.get_flag("use_image_id", True))
        self._tokens_per_tile = config.get_size("query_num", 64, limit=4096)

    def plan_layout(self, size: Size, split: bool, max_pixels: int | None) -> ImageLayout:
        if max(size) > _MAX_RATIO * min(size):
            raise InputError(
                f"this model takes no image that is over {_MAX_RATIO} times as long as it is wide", hint="crop it"
            )
        upper_limit = min(self._max_slices, (max_pixels or 2**62) // self._side**2) if split else 1
        overview = TileSpec((self._fit_to_patches(*size),))
        ideal = min(math.ceil(size.area / self._side**2), upper_limit)
        if ideal <= 1:
            return ImageLayout((overview,), self._tokens_per_tile)
        counts = [count for count in (ideal - 1, ideal, ideal + 1) if 1 < count <= upper_limit]
        splits = [Size(across, n // across) for n in counts for across in range(1, n + 1) if n % across == 0]
        shape = math.log(size.width / size.height)
        best = min(splits, key=lambda item: abs(shape - math.log(item.width / item.height)))
        tile = self._fit_to_patches(*(max(round(length / parts), 1) for length, parts in zip(size, best, strict=True)))
        return ImageLayout(
            (overview, TileSpec((Size(tile.width * best.width, tile.height * best.height),), best)),
            self._tokens_per_tile,
            best,
        )

    def _fit_to_patches(self, width: int, height: int) -> Size:
        """Returns a size in whole patches with this aspect ratio and about the area of a square slice."""
        ratio = width / height
        down = int(self._side / math.sqrt(ratio))
        return Size(*(max(round(item / self.patch_size), 1) * self.patch_size for item in (int(down * ratio), down)))

    def plan_encoded_image(self, image: EncodedImage) -> ImageLayout:
        return plan_tiled_embeddings(image, self._tokens_per_tile)

    def get_delimiters(self, layout: ImageLayout, index: int) -> list[str]:
        texts = [f"<image_id>{index}</image_id><image>" if self._numbered else "<image>", "</image>"]
        for y, x in np.ndindex(layout.split[::-1]) if layout.split else ():
            texts[-1] += "\n<slice>" if y and not x else "<slice>"
            texts.append("</slice>")
        return texts

    def build_encoder(self, b: Builder) -> Encoder:
        width = self._config.get_size("hidden_size", limit=MAX_WIDTH)
        drop_last = "drop_vision_last_layer"
        if width % _HEAD_SIZE:
            raise self._config.make_invalid_error(
                "hidden_size", f"a multiple of the resampler's head size, {_HEAD_SIZE}"
            )
        tower = siglip(b, self._tower, "vpm", self.patch_size, drop_last=self._config.get_flag(drop_last, True))
        resampler = _build_resampler(b, tower.width, width)
        queries = b.vector("resampler.query", self._tokens_per_tile, width)

        def encode(tile: Pixels, run: Run) -> Features:
            patches = Patches.from_tile(tile, self.patch_size)
            across, down = (_compute_position_buckets(count, len(tower.positions)) for count in patches.grid)
            positions = tower.positions[down[patches.y], across[patches.x]]
            inputs = {
                "positions": positions,
                "patches": self._patcher(tile, patches),
                "spans": make_full_spans(len(patches)),
            }
            x = run(tower.program, inputs)["hidden_states"]
            # The queries occupy the step's last tokens. The shorter of patches and queries is repeated as padding.
            rows = np.arange(max(len(patches), len(queries)))
            patch_indices = rows % len(patches)
            query_indices = (rows - len(rows)) % len(queries)
            sinusoids = _compute_sinusoids(max(patches.grid), width // 2)[
                np.stack([patches.x[patch_indices], patches.y[patch_indices]], axis=1)
            ]
            inputs = {
                "features": x[patch_indices],
                "sinusoids": sinusoids.reshape(len(rows), width),
                "queries": queries[query_indices],
                "spans": make_full_spans(len(rows), len(patches)),
            }
            return Features(run(resampler, inputs, len(queries))["embeddings"])

        return Encoder([tower.program, resampler], encode)


def _build_resampler(b: Builder, tower_width: int, width: int) -> Program:
    x = b.input("features", tower_width)
    sinusoids = b.input("sinusoids", width)
    queries = b.input("queries", width)
    norm = LayerNorm(b, 1e-6)
    spans = b.input("spans", 2)
    name = "resampler.attn"
    rows = get_stacked_rows(q=width, k=width, v=width)
    biases = b.vector(f"{name}.in_proj_bias", 3 * width)

    def project(x: Op, part: str) -> Op:
        weight = b.part(f"{name}.in_proj_weight", (3 * width, width), part, rows[part])
        return b.emit(Linear(f"{name}.in_proj[{part}]", width, x, weight, None if part == "k" else biases[rows[part]]))

    x = norm(x if tower_width == width else b.linear(x, "resampler.kv_proj", width), "resampler.ln_kv")
    v = project(x, "v")
    k = project(b.emit(Add("resampler.keys", width, x, sinusoids)), "k")
    attention_output = attend(b, name, project(norm(queries, "resampler.ln_q"), "q"), k, v, spans, _HEAD_SIZE)
    x = norm(b.linear(attention_output, f"{name}.out_proj", width, bias=True), "resampler.ln_post")
    weight = b.derived("resampler.proj", (width, width), width, width, Transposed)
    return b.program(embeddings=b.emit(Linear("resampler.proj", width, x, weight)))


def _compute_sinusoids(count: int, width: int) -> Floats:
    angles = np.arange(count, dtype=np.float32)[:, None] * compute_frequencies(10000, width)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


def _compute_position_buckets(count: int, side: int) -> Indices:
    """Returns the position embedding index of each of `count` patches, given `side` embeddings along an edge.

    That is i * side // count, except on bucket boundaries. The publisher's code compares two float32 ranges, so this
    reproduces the rounding of torch.arange, which computes sixteen values at a time from two rounded starts.
    """
    index = np.arange(count)
    step = float(np.float32(1) / np.float32(count))
    first = np.where(index < count // 16 * 16, index // 8 * 8, index)
    fractions = ((step * first).astype(np.float32) + step * (index - first)).astype(np.float32)
    return (np.arange(1, side) / side).astype(np.float32).searchsorted(fractions, "right")
