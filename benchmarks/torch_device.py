"""Compares a PyTorch device with transformers on the same device, in interleaved rounds.

    python benchmarks/torch_device.py MODEL [--device cpu] [--dtype float16] [--threads 2] 512:1 16:64

`N:M` times a whole call that greedily generates M tokens after N random ones. transformers uses its default attention
and cache. Each row of the output is a Markdown table row: median seconds, and the median ratio within a round.
"""

import argparse
import os
import time
from collections.abc import Callable

import numpy as np
import torch
import transformers

import edgeinfer


def time_call(call: Callable[..., list[int]], *arguments: object) -> tuple[float, list[int]]:
    start = time.perf_counter()
    tokens = call(*arguments)
    return time.perf_counter() - start, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="*", metavar="N:M", default=["512:1", "16:64", "2048:64"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "float16"], default="float32")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_intermixed_args()

    os.environ["EDGEINFER_TORCH_DTYPE"] = args.dtype
    model = edgeinfer.load(args.model, weights="float", device=f"torch:{args.device}", threads=args.threads)
    torch.set_num_threads(model.engine.runtime.cpu.threads)
    peer = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    peer.to(args.device).generation_config.eos_token_id = None

    def generate_edgeinfer(ids: np.ndarray, count: int) -> list[int]:
        options = {"temperature": 0, "repetition_penalty": 1.0, "ignore_eos": True, "speculate": False}
        return list(model.generate(ids, max_new_tokens=count, **options).tokens)

    @torch.inference_mode()
    def generate_transformers(ids: np.ndarray, count: int) -> list[int]:
        prompt, options = torch.tensor(ids[None], device=args.device), {"do_sample": False, "repetition_penalty": 1.0}
        output = peer.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, **options)
        return output[0, len(ids) :].tolist()

    print(
        f"torch {torch.__version__}, transformers "
        f"{transformers.__version__}, {model.engine.runtime.cpu.threads} threads\n"
    )
    print("| Prompt | New tokens | edgeinfer, s | transformers, s | Speedup | Same tokens |")
    print("| --- " * 6 + "|")
    random = np.random.default_rng(0)
    for call in (generate_edgeinfer, generate_transformers):
        call(np.arange(8), 2)
    for workload in args.workloads:
        prompt_token_count, count = map(int, workload.split(":"))
        seconds, identical_count = [], 0
        for _ in range(args.rounds):
            ids = random.integers(model.engine.info.vocab_size, size=prompt_token_count)  # a prefix cache miss
            (edgeinfer_seconds, edgeinfer_tokens), (peer_seconds, peer_tokens) = (
                time_call(generate_edgeinfer, ids, count),
                time_call(generate_transformers, ids, count),
            )
            seconds.append([edgeinfer_seconds, peer_seconds, peer_seconds / edgeinfer_seconds])
            identical_count += edgeinfer_tokens == peer_tokens
        figures = " | ".join(f"{figure:.2f}" for figure in np.median(seconds, axis=0))
        print(f"| {prompt_token_count} | {count} | {figures} | {identical_count} of {args.rounds} |", flush=True)


if __name__ == "__main__":
    main()
