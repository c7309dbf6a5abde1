"""Each architecture at full size with random weights: its efficiency relative to Llama, and its peak memory.

    python benchmarks/architectures.py DIRECTORY [NAME ...] [--weights int4] [--layers 4] [--only memory]

Checkpoints are written to DIRECTORY in their published file format, and reused. At full size they total 60 GB.
`--layers` shrinks the vocabulary in proportion, so that the LM head keeps its fraction of a step.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import edgeinfer
from edgeinfer._core import Matrix
from edgeinfer.checkpoint import Config
from edgeinfer.ir.program import Attention, DeltaRule
from edgeinfer.models.builder import Builder
from edgeinfer.models.registry import MODEL_SPECS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.torch_archives import make_archive

PROMPT_TOKENS, NEW_TOKENS = 512, 16
OVERHEAD_BYTES = 250 << 20  # allowed beyond the weights and the cache
SHARD_BYTES = 1 << 30
TIED = {"tie_word_embeddings": True}
Shapes = dict[str, tuple[int, ...]]


def make_config(
    model_type: str, layers: int, hidden_size: int, intermediate_size: int, heads: tuple[int, int, int], vocab: int
) -> dict[str, Any]:
    """`heads` are the query heads, the K/V heads and their size."""
    keys = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    values = dict(
        zip((*keys, "head_dim", "vocab_size"), (layers, hidden_size, intermediate_size, *heads, vocab), strict=True)
    )
    return {"model_type": model_type, **values}


MODELS = {
    "smollm2-360m": make_config("llama", 32, 960, 2560, (15, 5, 64), 49152) | TIED,
    "llama-3.2-1b": make_config("llama", 16, 2048, 8192, (32, 8, 64), 128256) | TIED,
    "smollm2-1.7b": make_config("llama", 24, 2048, 8192, (32, 32, 64), 49152) | TIED,
    "mistral-7b": make_config("mistral", 32, 4096, 14336, (32, 8, 128), 32000),
    "qwen-1.8b": make_config("qwen", 24, 2048, 11008, (16, 16, 128), 151936) | {"seq_length": 8192},
    "qwen1.5-1.8b": make_config("qwen2", 24, 2048, 5504, (16, 16, 128), 151936),
    "qwen3-1.7b": make_config("qwen3", 28, 2048, 6144, (16, 8, 128), 151936) | TIED,
    "qwen3.5-0.8b": make_config("qwen3_5_text", 24, 1024, 3584, (8, 2, 256), 248320)
    | TIED
    | {"linear_num_value_heads": 16},
    "qwen3.5-2b": make_config("qwen3_5_text", 24, 2048, 6144, (8, 2, 256), 248320)
    | TIED
    | {"linear_num_value_heads": 16},
    "phi-2": make_config("phi", 32, 2560, 10240, (32, 32, 80), 51200) | {"partial_rotary_factor": 0.4},
    "phi-3-mini": make_config("phi3", 32, 3072, 8192, (32, 32, 96), 32064) | {"sliding_window": 2047},
    "gemma-2b": make_config("gemma", 18, 2048, 16384, (8, 1, 256), 256000),
    "gemma-2-2b": make_config("gemma2", 26, 2304, 9216, (8, 4, 256), 256000),
    "gemma-3-1b": make_config("gemma3_text", 26, 1152, 6912, (4, 1, 256), 262144) | {"sliding_window": 512},
    "chatglm3-6b": {
        "model_type": "chatglm",
        "num_layers": 28,
        "hidden_size": 4096,
        "ffn_hidden_size": 13696,
        "num_attention_heads": 32,
        "multi_query_attention": True,
        "multi_query_group_num": 2,
        "add_qkv_bias": True,
        "padded_vocab_size": 65024,
    },
}


def truncate_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    depth, vocab = (
        ("num_layers", "padded_vocab_size") if "num_layers" in config else ("num_hidden_layers", "vocab_size")
    )
    layers = min(layers, config[depth])
    return config | {depth: layers, vocab: config[vocab] * layers // config[depth]}


def list_requirements(config: dict[str, Any]) -> tuple[Shapes, int]:
    """Returns the shapes of the required tensors, and the bytes of KV cache and state that a run uses."""
    # The embedding table's name selects gemma_pytorch's layout.
    known = (
        {"embedder.weight": (config["vocab_size"], config["hidden_size"])} if config["model_type"] == "gemma" else {}
    )
    builder = Builder(SimpleNamespace(tensors=dict.fromkeys(known), packed=None))
    ops = MODEL_SPECS[config["model_type"]].build_decoder(builder, Config(config, "")).program.ops
    cache = sum(2 * 2 * op.k.width * (PROMPT_TOKENS + NEW_TOKENS) for op in ops if isinstance(op, Attention))
    return builder.missing, cache + sum(4 * op.key_size * op.width for op in ops if isinstance(op, DeltaRule))


def write_checkpoint(directory: Path, config: dict[str, Any], shapes: Shapes) -> None:
    noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32)  # a prime, so that rows differ

    def make_tensor(shape: tuple[int, ...]) -> np.ndarray:
        scaled = noise * (shape[1] ** -0.5 if len(shape) == 2 else 0.5)
        return np.resize(scaled.astype(ml_dtypes.bfloat16), shape).copy()

    directory.mkdir(parents=True, exist_ok=True)
    if config["model_type"] == "gemma":
        (directory / "gemma.ckpt").write_bytes(
            make_archive({"model_state_dict": {n: make_tensor(s) for n, s in shapes.items()}})
        )
    else:
        stem, suffix = ("pytorch_model", "bin") if config["model_type"] == "chatglm" else ("model", "safetensors")
        ends = np.cumsum([2 * math.prod(shape) for shape in shapes.values()])
        files = {name: f"{stem}-{end // SHARD_BYTES}.{suffix}" for name, end in zip(shapes, ends, strict=True)}
        for file in set(files.values()):
            shard = {name: make_tensor(shape) for name, shape in shapes.items() if files[name] == file}
            if suffix == "bin":
                (directory / file).write_bytes(make_archive(shard))
            else:
                save_file(shard, directory / file)
        (directory / f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (directory / "config.json").write_text(json.dumps(config))  # last, to mark the checkpoint as complete


def measure_memory(directory: Path, weights: str, cache_bytes: int) -> list[int]:
    """Returns the peak MiB of an uncached load and one completion in a new process, and its upper bound."""
    script = (
        "import sys, edgeinfer; model = edgeinfer.load(sys.argv[1], weights=sys.argv[2]); "
        f"result = model.generate([1] * {PROMPT_TOKENS}, max_new_tokens={NEW_TOKENS}, ignore_eos=True); "
        "print(result.stats.peak_rss_bytes, model.engine.runner.weights.nbytes)"
    )
    with tempfile.TemporaryDirectory(dir=directory.parent) as cache:
        command = [sys.executable, "-c", script, directory, weights]
        peak, weight_bytes = map(
            int, subprocess.check_output(command, env=os.environ | {"EDGEINFER_CACHE": cache}).split()
        )
    return [peak >> 20, (weight_bytes + cache_bytes + OVERHEAD_BYTES) >> 20]


def measure_throughput(model: edgeinfer.Model) -> np.ndarray:
    """Returns prefill and decode tokens per second, then prefill multiply-adds and decode bytes per second."""
    formats, weights = model.engine.runner.weights.formats, model.engine.decoder.program.weights
    macs = sum(weight.n * weight.k for weight in weights if weight.role != "vocabulary")
    step_bytes = sum(Matrix.bytes(formats[weight], weight.n, weight.k) for weight in weights)
    ids = np.random.default_rng().integers(model.engine.info.vocab_size, size=PROMPT_TOKENS)  # new to the prefix cache
    greedy = {"temperature": 0, "ignore_eos": True, "speculate": False}
    prefill = PROMPT_TOKENS / model.generate(ids, max_new_tokens=1, **greedy).stats.prefill_s
    stats = model.generate(ids[:1], max_new_tokens=NEW_TOKENS + 1, **greedy).stats
    decode = NEW_TOKENS / (stats.decode_s + stats.sample_s)
    return np.array([prefill, decode, prefill * macs, decode * step_bytes])


def compare_throughput(directory: Path, llama: edgeinfer.Model, round_count: int) -> list[str]:
    with edgeinfer.load(directory, weights=llama.engine.precision) as model:
        # Interleaved, so that both see the same noise. The machine's peak rates cancel out of the ratios.
        rounds = np.array([[measure_throughput(model), measure_throughput(llama)] for _ in range(round_count)])
    prefill, decode = np.median(rounds[:, 0, :2], axis=0)
    ratios = np.median(rounds[:, 0, 2:] / rounds[:, 1, 2:], axis=0)
    return [f"{prefill:.0f}", f"{ratios[0]:.0%}", f"{decode:.1f}", f"{ratios[1]:.0%}"]


def prepare_checkpoint(root: Path, name: str, layers: int) -> tuple[Path, int]:
    """Returns the model's directory, and the bytes of KV cache and state that it uses."""
    config = truncate_layers(MODELS[name], layers)
    directory = root / f"{name}-{config.get('num_layers') or config['num_hidden_layers']}"
    shapes, cache_bytes = list_requirements(config)
    if not (directory / "config.json").exists():
        write_checkpoint(directory, config, shapes)
    return directory, cache_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--beside", choices=MODELS, default="llama-3.2-1b", metavar="NAME", help="the baseline model")
    parser.add_argument("--weights", choices=["int8", "int4"], default="int8")
    parser.add_argument("--layers", type=int, default=1000, help="the maximum layer count")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["speed", "memory"], help="each needs a separate load")
    args = parser.parse_intermixed_args()
    if unknown := set(args.names) - set(MODELS):
        parser.error(f"there is no model {min(unknown)}; use some of {', '.join(MODELS)}")

    print("| Model | Prefill, tokens/s | vs Llama | Decode, tokens/s | vs Llama | Peak MiB | Bound |")
    print("| --- " * 7 + "|")
    llama = None
    if args.only != "memory":
        llama = edgeinfer.load(prepare_checkpoint(args.directory, args.beside, args.layers)[0], weights=args.weights)
    for name in args.names or MODELS:
        directory, cache_bytes = prepare_checkpoint(args.directory, name, args.layers)
        speeds = ["-"] * 4 if llama is None else compare_throughput(directory, llama, args.rounds)
        cells = (
            name,
            *speeds,
            *(["-"] * 2 if args.only == "speed" else measure_memory(directory, args.weights, cache_bytes)),
        )
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
