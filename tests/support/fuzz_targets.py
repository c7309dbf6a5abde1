"""The targets of fuzz.py. Each writes valid files to a directory, and returns a function that tests one mutation."""

import contextlib
import copy
import io
import json
import math
import shutil
import zipfile
import zlib

import numpy as np
import safetensors
from PIL import Image
from safetensors.numpy import save

import edgeinfer
from edgeinfer.checkpoint import Tokenizer, open_checkpoint
from edgeinfer.checkpoint.pytorch import parse_pytorch_tensor
from edgeinfer.checkpoint.safetensors import read_safetensors
from edgeinfer.common.options import Options
from edgeinfer.inputs.chat import render_messages
from edgeinfer.inputs.messages import parse_messages
from edgeinfer.inputs.prompt import has_messages
from edgeinfer.media.images import RawImage
from edgeinfer.media.resize import BICUBIC, resize_image
from support import (
    DATA_DIRECTORY,
    adapters,
    equivalent_models,
    fake_generation,
    protobufs,
    tiny,
    tiny_vision,
    torch_archives,
    vocabulary_formats,
)
from support.mutations import STRINGS, join_safetensors, split_safetensors, words_in
from support.tiny_tokenizers import CHATML
from support.tool_calls import (
    ARGUMENTS,
    COMPLETIONS,
    PARAMETERS,
    TOOLS,
    WEATHER_CALL,
    create_generators,
    parse_chunks,
    split_text,
)

TARGETS = {}
IDS = tiny.make_prompt_ids(5)
IMAGE = tiny_vision.make_image(30, 20)
ARRAYS = {
    "w": tiny.make_random_array("w", 4, 6),
    "half": tiny.make_random_array("h", 2, 3, 2).astype(np.float16),
    "count": np.arange(3),
}
_CHECKSUM_FIELD = b',\n "checksum": '


def target(prepare):
    TARGETS[prepare.__name__.removesuffix("_").replace("_", "-")] = prepare
    return prepare


class OriginalFiles:
    """The original files under a directory. `replace_files` first restores those of the previous iteration."""

    def __init__(self, directory):
        self.data = {path: path.read_bytes() for path in sorted(directory.rglob("*")) if path.is_file()}
        self._replaced = {}

    def replace_files(self, files):
        for path in self._replaced:
            path.write_bytes(self.data[path]) if path in self.data else path.unlink()
        self._replaced = files
        for path, data in files.items():
            path.write_bytes(data)


def load(directory, **settings):
    weights = None if (directory / "edgeinfer.json").exists() else "float"
    return edgeinfer.load(directory, weights=weights, device="cpu", threads=1, **settings)


def run(directory, prompt=IDS, **settings):
    """Returns the model's logits, after checking that it generates."""
    with load(directory, **settings) as model:
        logits = model.forward(prompt).logits
        assert np.isfinite(logits).all()
        assert model.generate(prompt, max_new_tokens=2, seed=0).tokens
        return logits


def read_all(path):
    with contextlib.closing(open_checkpoint(path)) as checkpoint:
        for name, tensor in checkpoint.tensors.items():
            assert isinstance(name, str)
            with contextlib.suppress(edgeinfer.UnsupportedError):  # a type that is only listed
                whole = tensor.read()
                assert whole.shape == tensor.shape
                if whole.ndim and whole.size:
                    assert tensor.take([len(whole) - 1]).tobytes() == whole[-1:].tobytes()


@target
def safetensors_(directory):
    """Compares acceptance and contents with the safetensors library."""
    path, original = directory / "model.safetensors", save(ARRAYS | {"one": np.ones((), "f4")}, {"format": "pt"})

    def run_iteration(mutator):
        path.write_bytes(data := mutator.safetensors(original))
        try:
            expected = dict(safetensors.deserialize(data))
        except safetensors.SafetensorError:
            expected = None
        try:
            actual = read_safetensors(path)[0]
        except edgeinfer.CheckpointError:
            shapes = [entry["shape"] for entry in (expected or {}).values()]
            exceeds_limits = any(len(shape) > 32 or math.prod(filter(None, shape)) > 2**24 for shape in shapes)
            assert expected is None or exceeds_limits, "only the library accepts it"
            raise
        assert expected is None or actual.keys() == expected.keys()
        for name, tensor in actual.items():
            values = tensor.read()
            if expected is not None:
                assert (list(values.shape), values.tobytes()) == (expected[name]["shape"], expected[name]["data"])

    return run_iteration


@target
def shards(directory):
    (directory / "config.json").write_text('{"model_type": "llama"}')
    for name, array in ARRAYS.items():
        (directory / f"{name}.safetensors").write_bytes(save({name: array}))
    index = json.dumps({"metadata": {"total_size": 1}, "weight_map": {n: f"{n}.safetensors" for n in ARRAYS}}).encode()
    words = [
        *ARRAYS,
        *(f"{name}{end}" for name in ("w", "model", "config") for end in (".safetensors", ".bin", ".onnx")),
    ]

    def run_iteration(mutator):
        (directory / "model.safetensors.index.json").write_bytes(mutator.json(index, words))
        read_all(mutator.choice([directory, directory / "w.safetensors"]))

    return run_iteration


def make_torch_state(mutator):
    """Views of shared storages. Some have another offset, shape or strides than their storage allows."""
    base = ARRAYS["w"].copy()
    state = ARRAYS | {"transposed": base.T, "part": base[1:, ::2]}
    if mutator.chance(0.3):
        fields = {"offset": 1, "shape": (3, 2), "strides": (6, 2)}
        changed = mutator.tree(fields)
        state["odd"] = torch_archives.make_tensor_call(base, **changed if isinstance(changed, dict) else fields)
    return mutator.choice([state, state, {"state_dict": state, "step": 3}])


@target
def torch_zip(directory):
    (directory / "config.json").write_text('{"model_type": "llama"}')

    def run_iteration(mutator):
        data = torch_archives.make_archive(make_torch_state(mutator), protocol=mutator.choice((2, 2, 4)))
        if mutator.chance():  # Zipping it again makes the checksums right.
            with zipfile.ZipFile(io.BytesIO(data)) as file:
                members = {name.removeprefix("archive/"): file.read(name) for name in file.namelist()}
            name = mutator.choice(["data.pkl"] * 40 + list(members))
            members[name] = (
                mutator.pickle(members[name])
                if name == "data.pkl" and mutator.chance(0.8)
                else mutator.bytes(members[name])
            )
            data = torch_archives.make_zip_archive(members)
        elif not mutator.changes:
            data = mutator.bytes(data, mutator.choice([None, range(data.index(b"PK\1\2"), len(data))]))
        (directory / "pytorch_model.bin").write_bytes(data)
        read_all(directory)

    return run_iteration


@target
def torch_tensor(directory):
    """One tensor in memory, as the server receives it."""

    def run_iteration(mutator):
        fields = {"offset": 1, "shape": (3, 2), "strides": (6, 2)}
        changed = mutator.tree(fields) if mutator.chance(0.3) else fields
        tensor = torch_archives.make_tensor_call(ARRAYS["w"].copy(), **changed if isinstance(changed, dict) else fields)
        data = torch_archives.make_archive(tensor, legacy=mutator.chance(), protocol=mutator.choice((2, 2, 4)))
        if not mutator.changes:
            data = mutator.bytes(data)
        assert parse_pytorch_tensor(bytes(data), "input").nbytes <= len(data)

    return run_iteration


@target
def torch_legacy(directory):
    (directory / "config.json").write_text('{"model_type": "llama"}')

    def run_iteration(mutator):
        data = torch_archives.make_archive(make_torch_state(mutator), legacy=True, protocol=mutator.choice((2, 2, 4)))
        if mutator.chance():
            parts = torch_archives.split_legacy_archive(data)
            index = mutator.choice((0, 1, 2, 3, 3, 3, 3, 4, 4))
            parts[index] = mutator.pickle(parts[index])
            data = b"".join(parts)
        elif not mutator.changes:
            data = mutator.bytes(data)
        (directory / "pytorch_model.bin").write_bytes(data)
        read_all(directory)

    return run_iteration


def make_encodable(value):
    """Converts `value` to the closest one that Protocol Buffers can encode."""
    if isinstance(value, dict):
        return {key if type(key) is int else len(key) % 16: make_encodable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [make_encodable(item) for item in value if not isinstance(item, list)]
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    return value % 2**64 if isinstance(value, int) else value if isinstance(value, bytes) else 1.0


@target
def onnx(directory):
    layer, models = "model.layers.0", []
    tensors = {"model.embed_tokens.weight": ARRAYS["w"], f"{layer}.mlp.up_proj.weight": ARRAYS["w"]}
    tensors |= {f"{layer}.{name}": ARRAYS["w"][0] for name in ("norm.weight", "mlp.up_proj.bias")}
    for style, location in (("torchscript", None), ("dynamo", "model.onnx.data")):
        graph = protobufs.Graph(style, location=location).add(tensors)
        transposed = graph.add_node(
            "Transpose", "lm_head", "model.embed_tokens.weight", attributes=[{1: "perm", 8: [1, 0]}]
        )
        graph.add_node("Gemm", "lm_head", "x", transposed, attributes=[{1: "transB", 3: 1}])
        gain = graph.add_node("Constant", "", attributes=[{1: "value", 5: {1: [6], 2: 1, 9: bytes(24)}}])
        graph.add_node("Mul", "model.norm", "x", graph.add_node("Cast", "", gain))
        models += [{1: each.nodes, 5: each.initializers} for each in (graph, copy.deepcopy(graph).wrap_in_if())]
    (directory / "model.onnx.data").write_bytes(graph.external)
    (directory / "config.json").write_text('{"model_type": "gemma", "num_hidden_layers": 1}')
    words = words_in("checkpoint/onnx/*.py")

    def run_iteration(mutator):
        graph = mutator.choice(models)
        data = protobufs.encode_message(
            {7: make_encodable(mutator.tree(graph, words)) if mutator.chance(0.7) else graph}
        )
        (directory / "model.onnx").write_bytes(data if mutator.changes else mutator.bytes(data))
        read_all(directory)

    return run_iteration


def update_checksums(manifest, files):
    """A packed model's manifest with the checksums of these files, as docs/formats.md defines them."""
    data = files["packed.safetensors"]
    manifest = manifest | {"files": {name: zlib.crc32(files[name]) for name in manifest["files"]}}
    with contextlib.suppress(Exception):  # The header may be unparsable.
        header, body = split_safetensors(data)
        manifest["header"] = zlib.crc32(data[: len(data) - len(body)])
        manifest["tensors"] = {name: zlib.crc32(body[slice(*entry["data_offsets"])]) for name, entry in header.items()}
    return manifest


def serialize_manifest(manifest):
    body = json.dumps(manifest)[:-1].encode()
    return b"%b%b%d\n}\n" % (body, _CHECKSUM_FIELD, zlib.crc32(body))


@target
def packed(directory):
    """Unless its checksums are updated, a mutated model is rejected or gives the original logits."""
    stored = DATA_DIRECTORY / "packed"
    prompts = {"v1-int8": IDS, "v1-int4": IDS, "v2-int4": tiny_vision.make_messages(IMAGE)}
    logits = {name: run(shutil.copytree(stored / name, directory / name), prompt) for name, prompt in prompts.items()}
    originals, words = OriginalFiles(directory), words_in("checkpoint/packed.py")

    def run_iteration(mutator):
        mutator.note("model", name := mutator.choice(list(prompts)))
        files = {path.name: data for path, data in originals.data.items() if path.parent.name == name}
        manifest, fix_checksums = json.loads(files["edgeinfer.json"]), mutator.chance()
        del manifest["checksum"]
        mutator.note("file", file := mutator.choice(["packed.safetensors"] * 4 + ["edgeinfer.json", "config.json"]))
        changed = {
            file: mutator.safetensors(files[file]) if file == "packed.safetensors" else mutator.json(files[file], words)
        }
        if fix_checksums:
            manifest = (
                mutator.tree(manifest, words)
                if file == "edgeinfer.json"
                else update_checksums(manifest, files | changed)
            )
            changed["edgeinfer.json"] = serialize_manifest(manifest)
        originals.replace_files({directory / name / file: data for file, data in changed.items()})
        actual = run(directory / name, prompts[name])
        assert fix_checksums or np.array_equal(actual, logits[name]), "corruption was not detected"

    return run_iteration


def replace_manifest(data, change):
    """Returns the saved session `data` with `change` applied to its manifest, the first tensor."""
    header, body = split_safetensors(data)
    size = header["manifest"]["shape"][0]
    manifest = change(body[:size])
    for entry in header.values():
        entry["data_offsets"] = [offset and offset + len(manifest) - size for offset in entry["data_offsets"]]
    header["manifest"]["shape"] = [len(manifest)]
    return join_safetensors(header, manifest + body[size:])


@target
def session(directory):
    """Unless its checksum is updated, a mutated session is rejected or gives the original logits."""
    path, cases = directory / "saved.session", []
    sources = [(tiny.write_checkpoint(directory / name, tiny.CONFIGS[name]), IDS) for name in ("llama", "qwen3.5")]
    for source, prompt in [
        *sources,
        (tiny_vision.write_checkpoint(directory / "vision", "qwen3-vl"), tiny_vision.make_messages(IMAGE)),
    ]:
        with (model := load(source, prefix_cache=0)).session() as started:
            started.forward(prompt)
            started.save(path)
            cases.append((model, path.read_bytes(), started.forward([7]).logits))
    words = words_in("api/session_file.py")

    def run_iteration(mutator):
        model, original, logits = mutator.choice(cases)
        mutator.note("model", model.checkpoint.directory.name)
        data = (
            replace_manifest(original, lambda text: mutator.json(text, words))
            if mutator.chance(0.2)
            else mutator.safetensors(original)
        )
        fix_checksums = mutator.chance()
        path.write_bytes(data[:-4] + zlib.crc32(data[:-4]).to_bytes(4, "little") if fix_checksums else data)
        with model.session(path) as reopened:
            actual = reopened.forward([7]).logits
            assert np.isfinite(actual).all()
            assert fix_checksums or np.array_equal(actual, logits), "corruption was not detected"
            reopened.rewind(len(reopened) // 2)
            reopened.generate([8], max_new_tokens=2)

    return run_iteration


@target
def image(directory):
    """A mutated image file decodes to the size that its header declares, or raises an `Error`."""
    exif = Image.Exif()
    exif[0x0112] = 6
    originals = []
    for name, settings in {
        "plain.png": {},
        "rotated.png": {"exif": exif},
        "progressive.jpg": {"progressive": True, "exif": exif},
        "palette.gif": {"transparency": 0},
        "lossy.webp": {},
        "lossless.webp": {"lossless": True, "exif": exif},
        "rotated.tiff": {"exif": exif},
    }.items():
        Image.fromarray(np.arange(180, dtype=np.uint8).reshape(6, 10, 3)).save(directory / name, **settings)
        originals.append((directory / name).read_bytes())

    def run_iteration(mutator):
        raw_image = RawImage(mutator.bytes(mutator.choice(originals)))
        if math.prod(raw_image.size) <= 10**6:
            decoded = raw_image.decode()
            assert decoded.size == raw_image.size
            assert resize_image(decoded, (4, 4), BICUBIC).shape == (4, 4, 3)

    return run_iteration


@target
def embeddings(directory):
    path, rows = directory / "rows.safetensors", tiny.make_random_array("rows", 3, 4)
    extras, positions = tiny.make_random_array("extras", 3, 2, 4), np.arange(9).reshape(3, 3)
    edgeinfer.Embeddings(rows, ids=[5, -1, 6], positions=positions, extras=extras).save(path)
    original, npy_header = path.read_bytes(), {"descr": "<f4", "fortran_order": False, "shape": rows.shape}
    types = ["<f2", ">f4", "<f8", "<f16", "<i4", "|O", "|V4", "|V0", "<U1", "<c8", "<M8[s]", "(2,)f2", "f4,f4"]

    def npy(header):
        text = repr(header).encode(errors="replace") + b"\n"
        return b"\x93NUMPY\1\0" + (len(text) % 2**16).to_bytes(2, "little") + text + rows.tobytes()

    def run_iteration(mutator):
        if mutator.chance(0.4):
            data = npy(mutator.tree(npy_header, types)) if mutator.chance() else mutator.bytes(npy(npy_header))
        else:
            data = mutator.safetensors(original)
            if mutator.chance():  # A file need not have a checksum.
                data = data.replace(b'"crc32"', b'"other"')
        path.write_bytes(data)
        actual = edgeinfer.Embeddings.load(path)
        assert (
            actual.rows.dtype == np.float32
            and actual.rows.ndim == 2
            and actual.rows.size
            and np.isfinite(actual.rows).all()
        )
        assert actual.ids.shape == (len(actual),)
        assert b'"crc32"' not in data or actual.rows.tobytes() == rows.tobytes(), "corruption was not detected"

    return run_iteration


def create_settings_fuzzer(directory, names, words, check):
    """Returns a function that mutates one of the files `names` of a model under `directory`, and calls `check`."""
    originals, models = OriginalFiles(directory), sorted(directory.iterdir())
    for model in models:
        check(model)

    def run_iteration(mutator):
        model = mutator.choice(models)
        path = mutator.choice(
            [model / name for name in names if name.endswith(".json") or model / name in originals.data]
        )
        mutator.note(f"file {path.relative_to(directory)}")
        data = originals.data.get(path, b"{}")
        change = {".json": lambda data: mutator.json(data, words), ".safetensors": mutator.safetensors}.get(
            path.suffix, mutator.bytes
        )
        originals.replace_files({path: change(data)})
        check(path.parent)

    return run_iteration


@target
def config(directory):
    for name, model_config in tiny.CONFIGS.items():
        tiny.write_checkpoint(directory / name, model_config, tokenizer=False)
    for name in ("qwen", "phi-msft", "chatglm"):
        model_config, write = equivalent_models.EQUIVALENT_MODELS[name]
        for path in write(directory / name, tiny.make_tensors(model_config)).glob("tokenizer*"):
            path.unlink()
    words = words_in("models/*.py", "checkpoint/quantization.py", "decoding/stopping.py")
    return create_settings_fuzzer(directory, ["config.json"] * 9 + ["model.safetensors"], words, run)


@target
def vision(directory):
    for name, (_, processor) in tiny_vision.CONFIGS.items():
        tiny_vision.write_checkpoint(directory / name, name)
        if name == "qwen3.5":
            (directory / name / "processor_config.json").write_text(json.dumps({"image_processor": processor}))

    def check(source):
        with load(source) as model:
            assert np.isfinite(model.forward(tiny_vision.make_messages(IMAGE)).logits).all()

    names = ["config.json", "preprocessor_config.json"] * 4 + ["processor_config.json", "model.safetensors"]
    return create_settings_fuzzer(directory, names, words_in("models/vision/*.py"), check)


@target
def generation_config(directory):
    settings = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1}
    settings |= {"repetition_penalty": 1.1, "eos_token_id": [257, 258], "num_beams": 1, "max_new_tokens": 9}
    (tiny.write_checkpoint(directory / "llama", tiny.LLAMA) / "generation_config.json").write_text(json.dumps(settings))
    return create_settings_fuzzer(
        directory, ["generation_config.json"], words_in("common/options.py", "decoding/stopping.py"), run
    )


@target
def tokenizer(directory):
    flags = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False, "special": True}
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>", **flags}, "add_bos_token": True, "legacy": False}
    settings |= {"additional_special_tokens": ["<a>"], "chat_template": [{"name": "default", "template": CHATML}]}
    for name, write in vocabulary_formats.VOCABULARY_LOADERS.items():
        for age in ("new", "old"):
            (model := directory / f"{name}-{age}").mkdir()
            write(model)
            if age == "old":
                (model / "added_tokens.json").write_text('{"<b>": 300}')
                (model / "special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": "<c>", **flags}}))
            added = {"added_tokens_decoder": {"300": {"content": "<b>", **flags}}} if age == "new" else {}
            (model / "tokenizer_config.json").write_text(json.dumps(settings | added))

    def check(source):
        loaded = Tokenizer(source)
        text = loaded.escape_special_tokens("the <b> é</s>😀")
        if loaded.has_template:
            text = loaded.render_chat([{"role": "user", "content": text}])
        ids = loaded.encode(text, add_special_tokens=True)
        assert all(type(token) is int and token >= 0 for token in ids)
        for skip in (True, False):
            loaded.decode([*ids, 0, 300], skip_special_tokens=skip).encode()

    names = ["tokenizer_config.json"] * 6 + ["tokenizer.json"] * 2
    names += ["special_tokens_map.json", "added_tokens.json", "chat_template.json"]
    names += ["qwen.tiktoken", "tokenizer.model", "merges.txt"] * 2
    words = words_in("checkpoint/tokenizer/vocabularies/*.py", "checkpoint/tokenizer/template.py")
    return create_settings_fuzzer(directory, names, words, check)


@target
def adapter(directory):
    base, stored = (
        tiny.write_checkpoint(directory / "base", tiny.QWEN2, tokenizer=False),
        {"model.norm.weight": np.ones(96, "f4")},
    )
    for module, shape in ((adapters.Q, (96, 96)), (adapters.TABLE, (320, 96))):
        stored |= adapters.make_lora_factors(module, shape)[0]
    (directory / "adapters").mkdir()
    settings = {"alpha_pattern": {"q_proj": 4}, "use_rslora": False, "init_lora_weights": True, "use_dora": False}
    adapters.write_adapter(directory / "adapters" / "lora", stored, **settings)
    names = ["adapter_config.json", "adapter_model.safetensors"]
    return create_settings_fuzzer(
        directory / "adapters",
        names,
        words_in("weights/lora*.py", "checkpoint/tensor_names.py"),
        lambda source: run(base, adapter=source),
    )


@target
def messages(directory):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    parts = [{"type": "text", "text": "Hi"}, {"type": "embeddings", "embeddings": [[0.5, 1.0]]}]
    parts += [{"type": "image", "image": [[0.5], [1.0]], "grid": [1, 2]}, {"type": "image_url", "image_url": [[9]]}]
    original = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": parts}]
    original += [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "Sunny"}]
    templates = [*fake_generation.TEMPLATES.values(), tiny_vision.TEMPLATE]
    tokenizers = [
        fake_generation.make_tokenizer(directory, template, fake_generation.CALL_TOKENS) for template in templates
    ]
    words = sorted(set(words_in("inputs/*.py", "media/images.py")) - {"path", "url"})

    def run_iteration(mutator):
        loaded, changed = mutator.choice(tokenizers), mutator.tree(original, words)
        parsed = parse_messages(changed if has_messages(changed) else [changed])
        for part in render_messages(parsed, loaded, "\n", Options(tools=mutator.choice([[], TOOLS])), "IMAGE"):
            if isinstance(part, str):
                loaded.encode(part, add_special_tokens=False)

    return run_iteration


@target
def tool_calls(directory):
    """Parsing is independent of chunk boundaries, and text without a tool call is unchanged."""
    pieces = [
        *fake_generation.CALL_TOKENS,
        *fake_generation.THINK_TOKENS,
        *'{}[]":,\\ \n<>',
        "</parameter>",
        "<parameter=",
        "1e999",
    ]
    pieces += ["\\ud800", "NaN", "[" * 2000, "9" * 5000, *COMPLETIONS.values(), *STRINGS[:11]]

    generators = create_generators(directory)

    def run_iteration(mutator):
        format_name = mutator.choice(list(COMPLETIONS))
        generator = generators[format_name]
        starts_in_reasoning = mutator.chance(0.2)
        completion = COMPLETIONS[format_name]
        if mutator.chance(0.3):
            completion = completion.replace(ARGUMENTS, json.dumps(mutator.tree(WEATHER_CALL[1])))
        prefix = mutator.choice(["", "", "Well. ", "<think>\nHm\n</think>\n\n", "Hm</think>", "```json\n"])
        completion = prefix + completion * mutator.choice((1, 2))
        for _ in mutator.few():
            completion = mutator.text(completion, pieces)
        mutator.note(f"{format_name}: {completion!a:.1000}")
        chunks = split_text(completion, mutator.choices(range(len(completion) + 1), k=mutator.choice((1, 5, 60))))
        reasoning, text, calls = parse_chunks(generator, [completion], starts_in_reasoning)
        assert parse_chunks(generator, chunks, starts_in_reasoning) == (reasoning, text, calls)
        assert calls or text == completion or starts_in_reasoning or "<think>" in completion
        for name, arguments in calls:
            assert name in PARAMETERS and isinstance(arguments, dict)
            json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()

    return run_iteration
