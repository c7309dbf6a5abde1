"""Images in prompts: comparison with stored outputs of transformers, loading, packing and verification."""

import gc
import json
import logging
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import edgeinfer
from data.packed.make import exact_image_rows
from edgeinfer import _core
from edgeinfer.api.diagnostics.op_comparator import OpComparator
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.checkpoint import Config
from edgeinfer.checkpoint.packed import PackedModel
from edgeinfer.engine import encoder_runner as runtime
from edgeinfer.entrypoints.cli import main
from edgeinfer.ir.program import Linear, SpanAttention
from edgeinfer.models.vision import minicpmv
from edgeinfer.models.vision.pixels import Size
from edgeinfer.models.vision.qwen2_vl import Qwen2Vl
from edgeinfer.models.vision.smolvlm import SmolVlm
from edgeinfer.weights.encoder import EncoderWeights
from support import DATA_DIRECTORY, tiny, tiny_vision
from support.fault_injection import first_fault, miscompile
from support.metrics import compute_relative_error
from support.tiny_vision import CONFIGS, IMAGES, make_messages

GOLDEN_OUTPUTS = np.load(DATA_DIRECTORY / "golden" / "vision.npz")
IN_TRANSFORMERS = [name for name in CONFIGS if name != "minicpm-v"]
GREEDY = {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True}
# As in test_golden.py. A token passes twice as many int8 matmuls here, and the encoder has no int4 ones.
ERROR_LIMITS = {"float": 1e-5, "int8": 0.06, "int4": 0.35}
MINICPM = minicpmv.MiniCpmV(Config({}, ""), Config({}, ""))
QWEN = Qwen2Vl(Config({}, ""), Config({"min_pixels": 3136, "max_pixels": 12845056}, ""))
SMOL = SmolVlm(
    Config({"scale_factor": 4, "vision_config": {"image_size": 512, "patch_size": 16}}, ""),
    Config({"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}, ""),
)


def embed_images(model, *images, **options):
    embeddings = model.embed(make_messages(*images), **options)
    return embeddings.rows[embeddings.ids < 0]


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    return {name: tiny_vision.write_checkpoint(tmp_path_factory.mktemp(name), name) for name in CONFIGS}


@pytest.fixture(scope="module")
def float_models(directories):
    return {name: edgeinfer.load(directory, weights="float", threads=1) for name, directory in directories.items()}


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_three_images_match_transformers(name, float_models):
    model, prompt = float_models[name], make_messages(*IMAGES)
    assert model.tokenize(prompt) == GOLDEN_OUTPUTS[f"{name}/ids"].tolist()
    assert (
        compute_relative_error(model.embed(prompt).rows[:, ::12], GOLDEN_OUTPUTS[f"{name}/rows"])
        < ERROR_LIMITS["float"]
    )
    assert (
        compute_relative_error(model.forward(prompt).logits[-1], GOLDEN_OUTPUTS[f"{name}/logits"])
        < ERROR_LIMITS["float"]
    )
    for prompt_form in (prompt, model.embed(prompt)):  # positions must stay right while decoding
        assert model.generate(prompt_form, **GREEDY).tokens == GOLDEN_OUTPUTS[f"{name}/greedy"].tolist()
    options = {"split_images": False} if name == "smolvlm" else {"max_pixels": 1000}
    assert model.tokenize(prompt, **options) == GOLDEN_OUTPUTS[f"{name}/smaller/ids"].tolist()
    assert (
        compute_relative_error(model.forward(prompt, **options).logits[-1], GOLDEN_OUTPUTS[f"{name}/smaller/logits"])
        < ERROR_LIMITS["float"]
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_encoder_is_int8_at_both_quantized_precisions(name, directories, float_models):
    rows, prompt = {}, make_messages(*IMAGES)
    for weights in ("int8", "int4"):
        with edgeinfer.load(directories[name], weights=weights, threads=1) as model:
            rows[weights] = embed_images(model, *IMAGES)
            assert (
                compute_relative_error(model.forward(prompt).logits, float_models[name].forward(prompt).logits)
                < ERROR_LIMITS[weights]
            )
    np.testing.assert_array_equal(rows["int8"], rows["int4"])
    assert 1e-4 < compute_relative_error(rows["int8"], embed_images(float_models[name], *IMAGES)) < 0.04


def test_a_minicpm_slice_matches_its_equations_in_torch(float_models):
    assert (
        compute_relative_error(
            embed_images(float_models["minicpm-v"], IMAGES[1])[:, ::4], GOLDEN_OUTPUTS["minicpm-v/rows"]
        )
        < ERROR_LIMITS["float"]
    )


def test_minicpm_takes_an_overview_and_then_slices(float_models):
    model, pixels = float_models["minicpm-v"], tiny_vision.make_image(80, 80)
    text = model.checkpoint.tokenizer.decode(
        model.tokenize(make_messages(IMAGES[2], pixels)), skip_special_tokens=False
    )
    image, row = "<image>" + "<unk>" * 8 + "</image>", ("<slice>" + "<unk>" * 8 + "</slice>") * 2
    assert f"user\n<image_id>0</image_id>{image}\nand\n<image_id>1</image_id>{image}{row}\n{row}\nWhat" in text
    overview, *slices = embed_images(model, pixels).reshape(5, 8, -1)
    np.testing.assert_array_equal(overview, embed_images(model, pixels, split_images=False))
    np.testing.assert_array_equal(slices[1], embed_images(model, pixels[:40, 40:]))


def test_a_resampler_may_have_more_queries_than_patches(tmp_path):
    config = CONFIGS["minicpm-v"][0]
    few = tiny_vision.make_tensors(config)
    many = few | {"resampler.query": np.tile(few["resampler.query"], (20, 1))}
    with edgeinfer.load(
        tiny_vision.write_checkpoint(tmp_path, "minicpm-v", many, query_num=160), weights="float"
    ) as model:
        rows = embed_images(model, IMAGES[1]).reshape(20, 8, -1)
    assert (
        compute_relative_error(rows[..., ::4], np.tile(GOLDEN_OUTPUTS["minicpm-v/rows"], (20, 1, 1)))
        < ERROR_LIMITS["float"]
    )


def test_minicpm_rounds_positions_as_torch_does():
    actual = np.concatenate([minicpmv._compute_position_buckets(count, 70) for count in range(1, 120)])
    np.testing.assert_array_equal(actual, GOLDEN_OUTPUTS["buckets"])


def test_tiling_matches_the_published_processors():
    sizes = [Size(*size) for size in tiny_vision.SIZES]
    assert [list(QWEN.plan_layout(size, True, None).tile_specs[0].tile) for size in sizes] == GOLDEN_OUTPUTS[
        "sizes/qwen2-vl"
    ].tolist()
    assert [list(SMOL.plan_layout(size, True, None).split) for size in sizes] == GOLDEN_OUTPUTS[
        "sizes/smolvlm"
    ].tolist()
    # By hand from MiniCPM-V's rules: the overview, the slices across and down, and a slice.
    for size, expected in {
        (448, 448): [(448, 448)],
        (100, 50): [(630, 322)],
        (640, 480): [(518, 392), (2, 1), (364, 546)],
        (4032, 3024): [(518, 392), (3, 3), (518, 392)],
    }.items():
        overview, *slices = MINICPM.plan_layout(Size(*size), True, None).tile_specs
        assert [overview.tile, *(each for spec in slices for each in (spec.split, spec.tile))] == expected


@given(width=st.integers(1, 20000), ratio=st.floats(1, 199), tall=st.booleans(), budget=st.integers(1, 5_000_000))
def test_every_size_is_planned_within_its_budget(width, ratio, tall, budget):
    sides = width, -int(-width // ratio)
    size = Size(*sides[:: -1 if tall else 1])
    for model_type in (QWEN, SMOL, MINICPM):
        plan = model_type.plan_layout(size, True, budget)
        tiles = [spec.tile for spec in plan.tile_specs for _ in range(spec.split.area)]
        assert len(model_type.get_delimiters(plan, 0)) == len(tiles) + 1 == (plan.split.area + 2 if plan.split else 2)
        assert all(side > 0 and side % model_type.patch_size == 0 for tile in tiles for side in tile)
        if model_type is not QWEN:
            assert not plan.split or plan.split.area * (512 if model_type is SMOL else 448) ** 2 <= budget
        elif budget > 50_000 and min(plan.grid) > 1:
            assert tiles[0].area <= budget


@pytest.mark.parametrize("name", ["smolvlm", "qwen2.5-vl", "qwen3-vl", "minicpm-v"])
def test_extreme_aspect_ratios_work_or_raise(name, float_models):
    assert np.isfinite(embed_images(float_models[name], np.zeros((1, 1, 3), np.uint8))).all()
    strip = np.zeros((10, 10000, 3), np.uint8)
    if name.startswith("qwen"):
        with pytest.raises(edgeinfer.InputError, match=r"10000 x 10 pixels.*200 times"):
            float_models[name].embed(make_messages(strip))
    else:
        assert np.isfinite(embed_images(float_models[name], strip)).all()


@pytest.mark.parametrize("shape", [(1, 70000), (70000, 40)])
@pytest.mark.parametrize("name", ["smolvlm", "minicpm-v"])
def test_oversized_side_is_rejected_before_decoding(name, shape, float_models):
    with pytest.raises(edgeinfer.InputError, match=r"70000.*at most 65536"):
        float_models[name].tokenize(make_messages(Image.new("L", shape)))


def test_large_image_is_rejected_before_encoding(directories):
    with edgeinfer.load(directories["qwen2-vl"]) as model:
        large = make_messages(np.zeros((1200, 1200, 3), np.uint8))
        with pytest.raises(edgeinfer.InputError, match=r"90000 patches.*max_pixels"):
            model.embed(large, max_pixels=10**7)
        with pytest.raises(edgeinfer.InputError, match=r"context holds 512.*max_pixels"):
            model.embed(large, max_pixels=10**5)
        assert model.engine.encoder_runner._loaded is None


@pytest.mark.parametrize(
    ("name", "described"),
    [
        ("smolvlm", {"tiles": (2, 3)}),
        ("minicpm-v", {"tiles": (2, 2)}),
        ("qwen2-vl", {"grid": (6, 9)}),
        ("qwen3-vl", {"grid": (6, 9)}),
    ],
)
def test_user_embeddings_replace_the_image(name, described, float_models):
    model, image = float_models[name], make_messages(IMAGES[0])
    embeddings = model.embed(image)
    part = {"type": "image", "image": embeddings.rows[embeddings.ids < 0], **described}
    if embeddings.extras is not None:
        part["extras"] = embeddings.extras[embeddings.ids < 0]
    assert model.tokenize(make_messages(part)) == model.tokenize(image)
    np.testing.assert_array_equal(model.forward(make_messages(part)).logits, model.forward(image).logits)


@pytest.mark.parametrize(
    ("name", "shape", "described", "message"),
    [
        ("smolvlm", (3, tiny.HIDDEN_SIZE), {}, "3 rows, but this model has 4 slots"),
        ("smolvlm", (24, tiny.HIDDEN_SIZE), {"tiles": (2, 3)}, "24 rows, but this model has 28 slots"),
        ("smolvlm", (4, 48), {}, "width of 96"),
        ("qwen2-vl", (6, tiny.HIDDEN_SIZE), {}, "add 'grid'"),
        (
            "qwen2-vl",
            (6, tiny.HIDDEN_SIZE),
            {"grid": (2, 3), "extras": np.ones((6, 2, tiny.HIDDEN_SIZE))},
            "2 layers.*takes 0",
        ),
        (
            "qwen3-vl",
            (6, tiny.HIDDEN_SIZE),
            {"grid": (2, 3), "extras": np.ones((6, 3, tiny.HIDDEN_SIZE))},
            "3 layers.*takes 2",
        ),
    ],
)
def test_mismatched_user_embeddings_are_rejected(name, shape, described, message, float_models):
    with pytest.raises(edgeinfer.InputError, match=message):
        float_models[name].embed(
            make_messages({"type": "image", "image": tiny.make_random_array("rows", *shape), **described})
        )


def test_user_embeddings_without_deepstack_features_get_a_warning(float_models, caplog):
    with caplog.at_level(logging.WARNING, "edgeinfer"):
        float_models["qwen3-vl"].embed(
            make_messages(
                {"type": "image", "image": tiny.make_random_array("rows", 6, tiny.HIDDEN_SIZE), "grid": (2, 3)}
            )
        )
    assert "'extras'" in caplog.text


@pytest.mark.parametrize("image", [IMAGES[0], Image.new("L", (9, 1)), Image.new("F", (96, 4))])
def test_bare_image_error_suggests_a_message(image, float_models):
    with pytest.raises(edgeinfer.InputTypeError, match="part of a message"):
        float_models["smolvlm"].generate(image)


def test_text_models_reject_images_and_mrope_positions(float_models, tiny_llama):
    with edgeinfer.load(tiny_llama) as model:
        with pytest.raises(edgeinfer.UnsupportedError, match="only text"):
            model.generate(make_messages(IMAGES[0]))
        with pytest.raises(edgeinfer.InputError, match="three axes"):
            model.generate(float_models["qwen2-vl"].embed(make_messages(IMAGES[0])))


def test_positions_beyond_the_limit_are_rejected(float_models):
    model, rows = float_models["qwen2-vl"], tiny.make_random_array("rows", 2, tiny.HIDDEN_SIZE)

    def reaching(last):
        return edgeinfer.Embeddings(rows, positions=[[0, 0, 0], [1, last, 1]])

    last = model.engine.decoder.trained_context_length - 1
    assert np.isfinite(model.forward(reaching(last)).logits).all()
    half = {"type": "embeddings", "embeddings": reaching(last // 2)}
    for prompt in (reaching(last + 1), make_messages(half, half)):
        with pytest.raises(edgeinfer.InputError, match=f"positions take the prompt to .* end at {last};"):
            model.generate(prompt)


def test_encoder_loads_lazily_and_is_quantized_once(tmp_path, monkeypatch):
    calls = []
    for real in (EncoderWeights.load, EncoderWeights.quantize):

        def noting(weights, *arguments, real=real):
            calls.append(real.__name__)
            return real(weights, *arguments)

        monkeypatch.setattr(EncoderWeights, real.__name__, noting)
    directory, prompt = tiny_vision.write_checkpoint(tmp_path, "smolvlm"), make_messages(IMAGES[0])
    with edgeinfer.load(directory) as model:
        assert model.generate("Hi", **GREEDY).stats.vision_s == 0
        model.tokenize(prompt)
        model.embed(make_messages(tiny.make_random_array("rows", 4, tiny.HIDDEN_SIZE)))
        assert not calls
        stats, rows = model.generate(prompt, **GREEDY).stats, embed_images(model, IMAGES[1])
        assert stats.vision_s > 0 and stats.devices["vision"] == model.engine.device.name
    with edgeinfer.load(directory) as model:
        np.testing.assert_array_equal(embed_images(model, IMAGES[1]), rows)
    assert calls == ["load", "quantize", "load"]


def test_encoder_cache_is_shared_between_calls(directories):
    with edgeinfer.load(directories["qwen3-vl"], threads=1) as model, ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: model.embed(make_messages(IMAGES[0].copy())), range(4))
        assert [each.vision is not None for each in (first, *others)].count(True) == 1
        first.rows[:], first.extras[:] = 0, 0  # the arrays are copies
        again = model.embed(make_messages(IMAGES[0]))
        assert again.vision is None and np.array_equal(again.rows, others[0].rows) and again.extras.any()
        stats = model.generate(make_messages(IMAGES[0], text="Why?"), **GREEDY).stats
        assert stats.vision_s == 0 and "vision" not in stats.devices
        assert model.embed(make_messages(IMAGES[0]), max_pixels=1000).vision is not None


def test_same_size_images_do_not_collide_in_the_cache(directories):
    other = IMAGES[0].copy()
    other[40:48, 60:68] = 0
    with edgeinfer.load(directories["qwen3-vl"]) as cold, edgeinfer.load(directories["qwen3-vl"]) as warm:
        first = warm.generate(make_messages(IMAGES[0]), logprobs=1, **GREEDY)
        second, expected = (model.generate(make_messages(other), logprobs=1, **GREEDY) for model in (warm, cold))
    assert second.logprobs == expected.logprobs != first.logprobs


def test_least_recently_used_image_is_evicted(directories, monkeypatch):
    monkeypatch.setattr(runtime, "ENCODER_CACHE_BYTES", 2 * 4 * tiny.HIDDEN_SIZE * 4)
    with edgeinfer.load(directories["smolvlm"], threads=1) as model:
        works = [model.embed(make_messages(IMAGES[index]), split_images=False).vision for index in (0, 1, 0, 2, 0, 1)]
    assert [work is not None for work in works] == [True, True, False, True, False, True]


def call_after_each_step(monkeypatch, action):
    step = runtime.ProgramRunner.__call__

    def run_then_call(*arguments):
        outputs = step(*arguments)
        action()
        return outputs

    monkeypatch.setattr(runtime.ProgramRunner, "__call__", run_then_call)


def test_close_stops_encoding_after_the_current_tile(directories, monkeypatch):
    model, steps = edgeinfer.load(directories["smolvlm"], weights="float", threads=1), []
    closer = threading.Thread(target=model.close)

    def close_from_another_thread():
        steps.append(None)
        if len(steps) == 1:
            closer.start()
            for _ in range(500):
                if not model.engine.encoder_runner._lifetime.is_closed:
                    closer.join(0.01)

    call_after_each_step(monkeypatch, close_from_another_thread)
    with pytest.raises(edgeinfer.Error, match="is closed"):
        model.embed(make_messages(IMAGES[0]))
    closer.join()
    assert len(steps) == 2  # the tower and the connector, for one tile of seven


def test_interrupted_encoding_leaves_no_state(directories, float_models, monkeypatch):
    with edgeinfer.load(directories["smolvlm"], weights="float", threads=1) as model:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            call_after_each_step(patch, lambda: signal.default_int_handler(signal.SIGINT, None))
            model.embed(make_messages(IMAGES[0]))
        with ThreadPoolExecutor(1) as pool:  # this would deadlock if a lock were still held
            rows = pool.submit(embed_images, model, IMAGES[0]).result()
    np.testing.assert_array_equal(rows, embed_images(float_models["smolvlm"], IMAGES[0]))


def test_concurrent_images_get_their_own_embeddings(directories, float_models):
    with edgeinfer.load(directories["qwen2.5-vl"], weights="float", threads=1) as model, ThreadPoolExecutor(3) as pool:
        for image, rows in zip(IMAGES, pool.map(lambda each: embed_images(model, each), IMAGES), strict=True):
            np.testing.assert_array_equal(rows, embed_images(float_models["qwen2.5-vl"], image))


def test_a_file_that_changed_is_encoded_again(float_models, tmp_path):
    model, path = float_models["qwen2-vl"], tmp_path / "frame.bmp"
    for pixels in (IMAGES[1], IMAGES[1][::-1]):
        np.testing.assert_array_equal(
            embed_images(model, tiny_vision.save_image(path, pixels)), embed_images(model, pixels)
        )


def test_a_dropped_model_frees_its_encoder_at_once(directories):
    gc.disable()
    try:
        model = edgeinfer.load(directories["qwen2-vl"], threads=1)
        model.embed(make_messages(IMAGES[2]))
        vision = weakref.ref(model.engine.encoder_runner)
        del model
        assert vision() is None
    finally:
        gc.enable()


def test_a_device_that_takes_the_matrices_leaves_none_on_the_host(directories, monkeypatch):
    def upload_weights(device, weights, precision, load):
        matrices = load()
        held.extend(weakref.ref(matrices[weight]) for weight in weights if weight.role != "vocabulary")
        return dict.fromkeys(weights)

    held = []
    with edgeinfer.load(directories["smolvlm"], weights="int4") as model:
        weights, rows = model.engine.runner.weights, model.embed([5, 6]).rows
        monkeypatch.setattr(CpuDevice, "upload_weights", upload_weights)
        weights.upload_to_device(model.checkpoint, model.engine.runtime.cpu)
        model.engine.encoder_runner.load()
        assert held and not any(matrix() for matrix in held)
        np.testing.assert_array_equal(weights.embed([5, 6]), rows)
        assert all(isinstance(matrix, _core.Matrix) for matrix in weights.get_host_matrices(model.checkpoint).values())


@pytest.mark.parametrize("name", ["smolvlm", "qwen2.5-vl", "qwen3-vl", "minicpm-v"])
def test_packed_encoder_matches_its_source(name, directories, tmp_path):
    packed = edgeinfer.pack(directories[name], tmp_path / "packed", weights="int4")
    with edgeinfer.load(packed) as model, edgeinfer.load(directories[name], weights="int4") as source:
        np.testing.assert_array_equal(
            model.forward(make_messages(*IMAGES)).logits, source.forward(make_messages(*IMAGES)).logits
        )
        assert edgeinfer.verify(make_messages(IMAGES[2]), model).faults == []


def test_a_packed_encoder_is_checked_when_it_is_first_used(directories, tmp_path):
    packed = edgeinfer.pack(directories["smolvlm"], tmp_path / "packed")
    intact = (packed / "packed.safetensors").read_bytes()
    for name in ("post_layernorm.bias", "encoder.layers.0.mlp.fc1.weight:codes", "embeddings.patch_embedding.weight"):
        data = bytearray(intact)
        data[PackedModel(packed).tensors[f"model.vision_model.{name}"]._offset] ^= 1
        (packed / "packed.safetensors").write_bytes(data)
        with edgeinfer.load(packed) as model, pytest.raises(edgeinfer.CheckpointError, match=f"{name} is damaged"):
            model.embed(make_messages(IMAGES[0]))


def test_model_packed_without_encoder_accepts_text_and_embeddings(directories, tmp_path):
    result = CliRunner().invoke(main, ["pack", str(directories["smolvlm"]), str(tmp_path / "packed"), "--no-vision"])
    assert result.exit_code == 0
    assert json.loads((tmp_path / "packed" / "edgeinfer.json").read_text())["format_version"] == 1
    with edgeinfer.load(tmp_path / "packed") as model:
        with pytest.raises(edgeinfer.CheckpointError, match="packed without its image encoder"):
            model.generate(make_messages(IMAGES[0]))
        assert (
            len(model.generate(make_messages(tiny.make_random_array("rows", 4, tiny.HIDDEN_SIZE)), **GREEDY).tokens)
            == 12
        )
        assert edgeinfer.verify(model=model).ok


def test_stored_packed_encoder_matches_its_golden_embeddings(selected_isa):
    directory = DATA_DIRECTORY / "packed" / "v2-int4"
    with edgeinfer.load(directory, threads=1) as model:
        expected = np.load(directory.with_suffix(".npz"))["image_rows"]
        assert compute_relative_error(exact_image_rows(model), expected) < 1e-5
        assert compute_relative_error(embed_images(model, tiny_vision.make_image(24, 16)), expected) < 0.04


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"patch_size": 14}, edgeinfer.UnsupportedError, "patch_size is 14"),
        ({"do_resize": False}, edgeinfer.UnsupportedError, "do_resize"),
        ({"image_std": [0.5, 0, 0.5]}, edgeinfer.CheckpointError, "image_std"),
        ({"resample": "best"}, edgeinfer.CheckpointError, "resample"),
    ],
)
def test_invalid_image_setting_is_named_and_text_still_works(change, kind, message, tmp_path):
    directory = tiny_vision.write_checkpoint(tmp_path, "qwen2-vl")
    (directory / "processor_config.json").write_text(
        json.dumps({"image_processor": tiny_vision.QWEN_PROCESSOR | change})
    )
    with edgeinfer.load(directory, weights="float") as model:
        model.generate("Hi", **GREEDY)
        with pytest.raises(kind, match=message):
            model.generate(make_messages(IMAGES[0]))


def test_a_missing_or_broken_tensor_of_the_encoder_is_named(tmp_path):
    tensors, name = tiny_vision.make_tensors(CONFIGS["qwen2-vl"][0]), "model.visual.blocks.1.mlp.fc1"
    tensors[f"{name}.weight"][3, 4] = np.nan
    with edgeinfer.load(tiny_vision.write_checkpoint(tmp_path / "nan", "qwen2-vl", tensors), weights="float") as model:
        with pytest.raises(edgeinfer.NumericError, match="image encoder"):
            model.generate(make_messages(IMAGES[0]))
        assert first_fault(edgeinfer.verify(make_messages(IMAGES[2]), model)).op == f"Linear({name})"
    del tensors[f"{name}.weight"]
    with pytest.raises(edgeinfer.CheckpointError, match=f"lacks {name}"):
        edgeinfer.run(make_messages(IMAGES[0]), tiny_vision.write_checkpoint(tmp_path / "missing", "qwen2-vl", tensors))


@pytest.mark.parametrize("weights", ["float", "int8"])
@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl", "minicpm-v"])
def test_verify_passes_correct_encoders(name, weights, directories):
    report = edgeinfer.verify(
        make_messages(IMAGES[1], text=""), directories[name], weights=weights, threads=1, max_pixels=3000
    )
    assert (report.faults, report.remarks) == ([], []) and 0 < report.image_drift < ERROR_LIMITS[weights]


def write_with_outliers(directory):
    """Adds outlier channels, as in trained encoders, with correspondingly small weights in the next matrix."""
    tensors = tiny_vision.make_tensors(CONFIGS["smolvlm"][0])
    for index in range(2):
        layer = f"model.vision_model.encoder.layers.{index}"
        tensors[f"{layer}.layer_norm2.weight"][[3, 20]] *= 256
        tensors[f"{layer}.mlp.fc1.weight"][:, [3, 20]] /= 256
        tensors[f"{layer}.self_attn.v_proj.weight"][[5, 30]] *= 256
        tensors[f"{layer}.self_attn.out_proj.weight"][:, [5, 30]] /= 256
    return tiny_vision.write_checkpoint(directory, "smolvlm", tensors)


def test_verify_limits_allow_rounding_with_outliers(tmp_path, monkeypatch):
    steps, step = [], OpComparator._compare_op
    monkeypatch.setattr(OpComparator, "_compare_op", lambda *arguments: steps.append(step(*arguments)) or steps[-1])
    report = edgeinfer.verify(
        make_messages(IMAGES[2]), write_with_outliers(tmp_path), weights="int8", split_images=False, threads=1
    )
    assert report.ok and report.image_drift < 0.04
    for kind, least, most in ((Linear, 0.1, 0.4), (SpanAttention, 0.03, 0.3)):
        shares = [
            each.error / each.limit for each in steps if isinstance(each.op, kind) and ".layers." in each.op.label
        ]
        assert least < min(shares) and max(shares) < most


@pytest.mark.parametrize(
    ("op", "change"), [("mlp.fc1", lambda op: {"bias": None}), ("self_attn", lambda op: {"scale": op.scale * 1.5})]
)
def test_outliers_do_not_mask_a_faulty_encoder_op(op, change, tmp_path, monkeypatch):
    label = f"model.vision_model.encoder.layers.1.{op}"
    with edgeinfer.load(write_with_outliers(tmp_path), weights="int8", threads=1) as model:
        model.engine.encoder_runner.load()
        miscompile(monkeypatch, label, change)
        assert first_fault(edgeinfer.verify(make_messages(IMAGES[2]), model, split_images=False)).op.endswith(
            f"({label})"
        )


def test_verify_names_a_wrong_op_of_the_encoder(directories, tmp_path, monkeypatch):
    label, image = (
        "model.vision_model.encoder.layers.1.self_attn",
        tiny_vision.save_image(tmp_path / "a.png", IMAGES[0]),
    )
    command = ["verify", f"--model={directories['smolvlm']}", "--weights=float", "--json"]
    miscompile(monkeypatch, label, lambda op: {"scale": op.scale * 1.1})
    for arguments, faults in (([], 1), ([f"--image={image}"], 1), (["Hello"], 0)):
        result = CliRunner().invoke(main, command + arguments)
        assert result.exit_code == faults
        assert [fault["op"] for fault in json.loads(result.stdout)["faults"]] == [f"SpanAttention({label})"] * faults
