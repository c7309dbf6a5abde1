"""Writes a packed model of the current format, and its expected outputs. Never regenerate those of earlier formats.

PYTHONPATH=tests python tests/data/packed/make.py
"""

import tempfile
from pathlib import Path

import numpy as np

import edgeinfer
from edgeinfer.checkpoint.packed import FORMAT_VERSION
from edgeinfer.ir import reference
from support import tiny_vision

SMALL = {"intermediate_size": 80, "num_hidden_layers": 1, "vocab_size": 280}


def exact_logits(model, prompt):
    """Returns the float reference's logits on the dequantized weights, which no release may change."""
    engine, rows = model.engine, model.embed(prompt).rows
    kernels, matrices = engine.runtime.cpu.kernels, engine.runner.weights.get_host_matrices(model.checkpoint)
    inputs = engine.decoder.build_prompt_inputs(rows)
    return reference.run(
        engine.decoder.program, inputs, lambda w, *span: kernels.dequantize(matrices[w], range(*span))
    )["logits"]


def exact_image_rows(model):
    """Returns the float reference's image embeddings on the dequantized encoder weights."""
    vision, kernels = model.engine.encoder_runner, model.engine.runtime.cpu.kernels
    matrices = vision.create_weights(model.engine.runtime.cpu).load(model.checkpoint)

    def read_rows(weight, *span):
        stored = weight.tensor is not None
        return reference.stored_rows(weight, *span) if stored else kernels.dequantize(matrices[weight], range(*span))

    def run(program, inputs):
        return reference.run(program, inputs, read_rows)

    return vision.encoder.encode(tiny_vision.make_image(24, 16), run).rows


if __name__ == "__main__":
    directory, (config, _) = Path(__file__).parent / f"v{FORMAT_VERSION}-int4", tiny_vision.CONFIGS["qwen3-vl"]
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "deepstack_visual_indexes": [0]}
    changes = {"text_config": config["text_config"] | SMALL, "vision_config": config["vision_config"] | tower}
    with tempfile.TemporaryDirectory() as source:
        edgeinfer.pack(tiny_vision.write_checkpoint(Path(source), "qwen3-vl", **changes), directory, weights="int4")
    with edgeinfer.load(directory) as model:
        expected_outputs = {"logits": exact_logits(model, "Hi")[-8:], "image_rows": exact_image_rows(model)}
        np.savez(directory.with_suffix(".npz"), ids=model.tokenize("Hi"), **expected_outputs)
