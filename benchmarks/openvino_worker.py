"""Times OpenVINO GenAI for compare.py, in its own environment.

Each input line is `PROMPT_TOKEN_COUNT DECODE_STEP_COUNT`, and each output line is the tokens per second.
"""

import sys
import time

import numpy as np
import openvino
import openvino_genai

model_directory, thread_count = sys.argv[1:]
pipeline = openvino_genai.LLMPipeline(model_directory, "CPU", INFERENCE_NUM_THREADS=int(thread_count))
rng = np.random.default_rng(0)
for line in sys.stdin:
    prompt_token_count, decode_step_count = map(int, line.split())
    token_ids = openvino.Tensor(rng.integers(100, 30_000, (1, prompt_token_count)))  # new ids miss its prefix cache
    start = time.perf_counter()
    config = openvino_genai.GenerationConfig(max_new_tokens=decode_step_count + 1, ignore_eos=True)
    result = pipeline.generate(token_ids, config)
    elapsed_seconds = time.perf_counter() - start
    if decode_step_count:
        decode_seconds = elapsed_seconds - result.perf_metrics.get_ttft().mean / 1e3
        print(decode_step_count / decode_seconds, flush=True)
    else:
        print(prompt_token_count / elapsed_seconds, flush=True)
