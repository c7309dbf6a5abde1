"""Images: time to first token beside transformers', and full-size encoders' speed and memory.

    python benchmarks/vision.py first-token PYTHON [--image FILE]    PYTHON has torch, transformers and Pillow
    python benchmarks/vision.py encoders DIRECTORY [NAME ...] [--layers 4] [--only memory]

The encoders have random weights, which are written to DIRECTORY and kept for the next run: 3.6 GB at full size.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from PIL import Image
from safetensors.numpy import save_file

import edgeinfer
from edgeinfer import _core
from edgeinfer.checkpoint import Checkpoint, Config, open_checkpoint
from edgeinfer.common.hardware import release_freed_memory
from edgeinfer.engine.encoder_runner import EncoderRunner
from edgeinfer.engine.lifetime import Lifetime
from edgeinfer.engine.runtime import Runtime
from edgeinfer.ir.program import Linear, SpanAttention
from edgeinfer.media.images import RawImage
from edgeinfer.models.builder import Builder
from edgeinfer.models.registry import MODEL_SPECS
from edgeinfer.weights import calibration_image

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this image in detail."
SIDE = 448
# What differs from each architecture's defaults.
ENCODERS = {
    "qwen2-vl-2b": {"model_type": "qwen2_vl", "vision_config": {"hidden_size": 1536}},
    "qwen2.5-vl-3b": {"model_type": "qwen2_5_vl", "vision_config": {"hidden_size": 1280, "out_hidden_size": 2048}},
    "minicpm-v-2.6": {"model_type": "minicpmv", "hidden_size": 3584, "drop_vision_last_layer": False},
}


def measure_first_token(args: argparse.Namespace) -> None:
    """The engines are interleaved, and each figure is the best of its rounds."""
    model = edgeinfer.load(MODEL, threads=args.threads)
    command = [
        args.python,
        Path(__file__).with_name("vision_worker.py"),
        MODEL,
        str(model.engine.runtime.cpu.threads),
        *args.dtypes,
    ]
    image = (
        Image.open(args.image).convert("RGB")
        if args.image
        else calibration_image.make_calibration_image().rgb().resize((1024, 768))
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as peer, tempfile.TemporaryDirectory() as directory:
        print(
            f"{image.width} x {image.height} pixels, "
            f"{model.engine.runtime.cpu.threads} threads, {peer.stdout.readline()}"
        )
        print(f"| Image | Rows | edgeinfer int8, s | Of which vision | {' | '.join(args.dtypes)} | Ratio to the best |")
        print("| --- " * (5 + len(args.dtypes)) + "|")
        for split in [case == "split" for case in args.cases]:
            times = []
            for shift in range(args.rounds):
                path = f"{directory}/{split}{shift}.jpg"  # a new image each time, to miss the encoder cache
                Image.fromarray(np.roll(image, shift, axis=1)).save(path, quality=92)
                parts = [{"type": "image", "image": path}, {"type": "text", "text": QUESTION}]
                started = time.perf_counter()
                stats = model.generate([{"role": "user", "content": parts}], max_new_tokens=1, split_images=split).stats
                times.append([time.perf_counter() - started, stats.vision_s])
                for dtype in args.dtypes:
                    print(json.dumps([dtype, path, QUESTION, split]), file=peer.stdin, flush=True)
                    times[-1].append(float(peer.stdout.readline()))
            best = np.min(times, axis=0)
            figures = " | ".join(f"{seconds:.3f}" for seconds in best)
            name = "Split" if split else "One tile"
            print(f"| {name} | {stats.prompt_tokens} | {figures} | {min(best[2:]) / best[0]:.2f} |", flush=True)


def write_checkpoint(directory: Path, config: dict) -> Path:
    """A checkpoint with an encoder and nothing else."""
    if not (directory / "config.json").exists():
        directory.mkdir(parents=True, exist_ok=True)
        builder = Builder(SimpleNamespace(packed=None, tensors={}))
        MODEL_SPECS[config["model_type"]].vision_model_class(Config(config, ""), Config({}, "")).build_encoder(builder)
        noise, tensors = np.random.default_rng(0).standard_normal(1_000_003, np.float32), {}
        for name, shape in builder.missing.items():
            values = noise / np.prod(shape[1:]) ** 0.5 if shape[1:] else noise[:99991] / 10 + name.endswith("weight")
            tensors[name] = np.resize(values.astype(ml_dtypes.bfloat16), shape)
        save_file(tensors, directory / "model.safetensors")
        (directory / "config.json").write_text(json.dumps(config))
    return directory


def make_image(side: int, shift: int = 0) -> RawImage:
    return RawImage(np.roll(calibration_image.make_calibration_image().rgb().resize((side, side)), shift, axis=1))


def create_runner(checkpoint: Checkpoint, runtime: Runtime) -> EncoderRunner:
    memory = runtime.memory.open_account(runtime.cpu.get_free_bytes)
    return EncoderRunner(checkpoint, runtime, runtime.cpu, "int8", memory, Lifetime(checkpoint.directory))


def time_encoding(runner: EncoderRunner, image: RawImage) -> float:
    """Returns the seconds that encoding `image` takes, without the encoder cache."""
    layout = runner.get_vision_model().plan_raw_image(image, True, 16 * SIDE**2)
    _, (seconds, _) = runner.encode_image(image, layout, None, lambda call: call())
    return seconds


def count_multiply_adds(runner: EncoderRunner) -> np.ndarray:
    """Returns one tile's multiply-adds: in matmuls with weights, and in attention."""
    counts = np.zeros(2)

    def count(program, inputs, output_count=None):
        values = program.bind_inputs(inputs)
        token_count = len(next(iter(inputs.values())))
        rows = dict.fromkeys(program.ops, output_count or token_count)
        for op in reversed(program.ops):
            for operand in op.operands:
                keyed = operand in op.context_operands
                rows[operand] = max(rows.get(operand, 0), token_count if keyed else rows[op])
            if isinstance(op, Linear):
                counts[0] += rows[op] * op.weight.n * op.weight.k
            elif isinstance(op, SpanAttention):
                counts[1] += 2 * op.width * np.diff(values[op.spans][-rows[op] :]).sum(dtype=np.float64)
        return {name: np.zeros((rows[op], op.width), np.float32) for name, op in program.outputs.items()}

    runner.encoder.encode(np.zeros((SIDE, SIDE, 3), np.uint8), count)
    return counts


def measure_peak_growth(runner: EncoderRunner, image: RawImage) -> int:
    """The MiB by which encoding raises the resident memory at its peak."""

    def read_status_kib(key: str) -> int:
        return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10

    runner.load()
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = read_status_kib("VmRSS")
    time_encoding(runner, image)
    return read_status_kib("VmHWM") - before


def measure_encoders(args: argparse.Namespace) -> None:
    runtime = Runtime(args.threads)
    cpu = runtime.cpu
    print(f"{cpu.kernels.name}, {cpu.threads} threads")
    for name in args.names or ENCODERS:
        config = ENCODERS[name]
        if args.layers:
            depth = {"depth": args.layers, "num_hidden_layers": args.layers, "fullatt_block_indexes": [args.layers - 1]}
            config = config | {"vision_config": config.get("vision_config", {}) | depth}
        checkpoint = open_checkpoint(write_checkpoint(args.directory / f"{name}-{args.layers or 'all'}", config))
        runner = create_runner(checkpoint, runtime)
        print(f"{name}: {runner.load().weights.nbytes >> 20} MiB of weights")
        if args.only != "memory":
            rounds = [
                (time_encoding(runner, make_image(SIDE, shift + 1)), _core.measure_roofline(cpu.kernels, cpu.pool)[1])
                for shift in range(args.rounds)
            ]
            seconds, ceiling = min(each for each, _ in rounds), max(each for _, each in rounds)
            matmuls, attention = count_multiply_adds(runner)
            shares = np.array([matmuls, matmuls + attention]) / seconds / ceiling
            print(
                f"  {SIDE} x {SIDE}: {seconds:.3f} s for {matmuls / 1e9:.0f} G multiply-adds with weights and "
                f"{attention / 1e9:.0f} G in attention; of a ceiling of {ceiling / 1e9:.0f} G/s that is "
                f"{shares[0]:.2f}, or {shares[1]:.2f} with attention"
            )
        runner.close()
        for side in (SIDE, 2 * SIDE, 1428) if args.only != "speed" else ():
            growth = measure_peak_growth(
                create_runner(checkpoint, runtime), make_image(side)
            )  # a used runner keeps its buffers
            print(f"  {(side / SIDE) ** 2:.1f} times the pixels: {growth} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    first_token_parser, encoders_parser = commands.add_parser("first-token"), commands.add_parser("encoders")
    first_token_parser.add_argument("python")
    first_token_parser.add_argument(
        "--image", help="by default a synthetic image of 1024 x 768; either is saved as a JPEG"
    )
    first_token_parser.add_argument(
        "--dtypes", nargs="+", default=["bfloat16", "float32"], help="transformers' precisions"
    )
    first_token_parser.add_argument("--cases", nargs="+", choices=["tile", "split"], default=["tile", "split"])
    encoders_parser.add_argument("directory", type=Path)
    encoders_parser.add_argument("names", nargs="*", help=", ".join(ENCODERS))
    encoders_parser.add_argument("--layers", type=int)
    encoders_parser.add_argument("--only", choices=["speed", "memory"])
    for command, work in ((first_token_parser, measure_first_token), (encoders_parser, measure_encoders)):
        command.add_argument("--threads", type=int)
        command.add_argument("--rounds", type=int, default=4)
        command.set_defaults(work=work)
    args = parser.parse_args()
    args.work(args)


if __name__ == "__main__":
    main()
