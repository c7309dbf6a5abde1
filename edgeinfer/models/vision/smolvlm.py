"""SmolVLM and Idefics3: square tiles and then an overview, through SigLIP and a pixel shuffle."""

from edgeinfer.checkpoint import Config
from edgeinfer.media.images import EncodedImage
from edgeinfer.media.resize import LANCZOS, Pixels
from edgeinfer.models.builder import MAX_WIDTH, Builder
from edgeinfer.models.vision.base import Encoder, Features, ImageLayout, Run, VisionModel, plan_tiled_embeddings
from edgeinfer.models.vision.blocks import MAX_PATCH_SIZE, make_full_spans
from edgeinfer.models.vision.pixels import Patcher, Patches, Size, TileSpec, read_resample
from edgeinfer.models.vision.siglip import siglip

_MAX_EDGE = 4096
_IMAGE_DELIMITER = "<fake_token_around_image>"
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}


class SmolVlm(VisionModel):
    placeholder = image_token = "<image>"
    prefixes = ("model.vision_model.", "model.connector.")

    def __init__(self, config: Config, settings: Config) -> None:
        self._tower = tower = config.get_section("vision_config").with_defaults(**_DEFAULTS)
        self._width = config.get_section("text_config").get_size("hidden_size", 4096, limit=MAX_WIDTH)
        self.patch_size = tower.get_size("patch_size", limit=MAX_PATCH_SIZE)
        self.resample = read_resample(settings, LANCZOS)
        self._patcher = Patcher.read(settings, self.patch_size, [0.5] * 3, [0.5] * 3)
        self._tile = settings.get_section("max_image_size").get_size(
            "longest_edge", tower.get_size("image_size"), limit=_MAX_EDGE
        )
        self._edge = min(settings.get_section("size").get_size("longest_edge", 4 * self._tile), _MAX_EDGE)
        self._splits = settings.get_flag("do_image_splitting", True)
        self._shuffle = config.get_size("scale_factor", 2)
        side = self._tile // self.patch_size
        if not side or side % self._shuffle:
            raise config.make_invalid_error("scale_factor", f"a divisor of the {side} patches along a tile")
        self._tokens_per_tile = (side // self._shuffle) ** 2

    def plan_layout(self, size: Size, split: bool, max_pixels: int | None) -> ImageLayout:
        tile = Size(self._tile, self._tile)
        if not (split and self._splits):
            return ImageLayout((TileSpec((_scale_to_edge(size, self._edge), tile)),), self._tokens_per_tile)
        for edge in (self._edge, *range((self._edge - 1) // self._tile * self._tile, 0, -self._tile)):
            scaled = _scale_to_edge(size, edge)
            count = self._count_tiles(scaled)
            if max_pixels is None or count.area * tile.area <= max_pixels:
                break
        sizes = scaled, Size(count.width * self._tile, count.height * self._tile)
        if count.area == 1:
            return ImageLayout((TileSpec(sizes),), self._tokens_per_tile)
        return ImageLayout((TileSpec(sizes, count), TileSpec((*sizes, tile))), self._tokens_per_tile, count)

    def _count_tiles(self, size: Size) -> Size:
        """Returns the tile grid. Rounds the longer edge up to whole tiles, then scales and rounds up the other."""
        longer = -(-max(size) // self._tile)
        ratio = size.width / size.height
        if size.width >= size.height:
            return Size(longer, max(1, -(-int(longer * self._tile / ratio) // self._tile)))
        return Size(max(1, -(-int(longer * self._tile * ratio) // self._tile)), longer)

    def plan_encoded_image(self, image: EncodedImage) -> ImageLayout:
        return plan_tiled_embeddings(image, self._tokens_per_tile)

    def get_delimiters(self, layout: ImageLayout, index: int) -> list[str]:
        if layout.split is None:
            return [f"{_IMAGE_DELIMITER}<global-img>", _IMAGE_DELIMITER]
        tiles = [
            ("\n" if y and not x else "") + f"{_IMAGE_DELIMITER}<row_{y + 1}_col_{x + 1}>"
            for y in range(layout.split.height)
            for x in range(layout.split.width)
        ]
        return [*tiles, f"\n\n{_IMAGE_DELIMITER}<global-img>", _IMAGE_DELIMITER]

    def build_encoder(self, b: Builder) -> Encoder:
        tower = siglip(b, self._tower, "model.vision_model", self.patch_size)
        shuffled = b.input("shuffled", tower.width * self._shuffle**2)
        connector = b.program(embeddings=b.linear(shuffled, "model.connector.modality_projection.proj", self._width))

        def encode(tile: Pixels, run: Run) -> Features:
            patches = Patches.from_tile(tile, self.patch_size, self._shuffle)
            side = len(tower.positions)
            positions = tower.positions[patches.y * side // patches.grid.height, patches.x * side // patches.grid.width]
            inputs = {
                "positions": positions,
                "patches": self._patcher(tile, patches),
                "spans": make_full_spans(len(patches)),
            }
            x = run(tower.program, inputs)["hidden_states"]
            return Features(run(connector, {"shuffled": x.reshape(-1, shuffled.width)})["embeddings"])

        return Encoder([tower.program, connector], encode)


def _scale_to_edge(size: Size, edge: int) -> Size:
    """Returns `size` scaled so that the longer edge is `edge`. The other is rounded up to an even number."""
    ratio = size.width / size.height
    other = int(edge / ratio if size.width >= size.height else edge * ratio)
    other = max(other + other % 2, 1)
    return Size(edge, other) if size.width >= size.height else Size(other, edge)
