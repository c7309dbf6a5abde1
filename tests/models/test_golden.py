"""Compares whole models with stored outputs of transformers, and int4 models with the float reference."""

import numpy as np
import pytest

import edgeinfer
from edgeinfer._core import Format
from edgeinfer.ir import reference
from support import DATA_DIRECTORY, tiny
from support.metrics import compute_relative_error

GOLDEN_OUTPUTS = np.load(DATA_DIRECTORY / "golden" / "answers.npz")
EMBEDDINGS = tiny.make_random_array("embeddings", 70, tiny.HIDDEN_SIZE)
# Quantization adds about 1% of error per matmul at int8 and 8% at int4, and a token passes about ten in series.
ERROR_LIMITS = {"float": 1e-5, "int8": 0.04, "int4": 0.35}
# Against its own dequantized weights, an int4 model differs only by activation rounding. That is one of the two equal,
# independent error sources behind the int8 limit.
ACTIVATION_ERROR_LIMIT = ERROR_LIMITS["int8"] / 2**0.5
# The rotation makes weights about Gaussian. The best uniform 16-level quantizer then has a relative error of 0.108,
# and 255 levels over four standard deviations on each side have 0.009. The limits add a margin for small matrices.
WEIGHT_ERROR_LIMITS = {Format.int4: 0.12, Format.int8: 0.012, Format.int8_planes: 0.012}


@pytest.fixture(scope="module", params=tiny.CONFIGS)
def case(request, tmp_path_factory):
    directory = tiny.write_checkpoint(tmp_path_factory.mktemp("model"), tiny.CONFIGS[request.param])
    return directory, lambda key: GOLDEN_OUTPUTS[f"{request.param}/{key}"]


@pytest.mark.parametrize("weights", ERROR_LIMITS)
def test_logits_match_transformers(case, weights, selected_isa):
    directory, get_expected = case
    with edgeinfer.load(directory, weights=weights) as model:
        assert (
            compute_relative_error(
                model.forward(tiny.make_prompt_ids(70)).logits[tiny.GOLDEN_LOGIT_SLICE], get_expected("ids")
            )
            < ERROR_LIMITS[weights]
        )
        output = model.forward(EMBEDDINGS)
    assert compute_relative_error(output.logits[-1], get_expected("embeddings")) < ERROR_LIMITS[weights]
    assert compute_relative_error(output.hidden[-1], get_expected("hidden")) < ERROR_LIMITS[weights]


def test_greedy_tokens_match_transformers(case):
    directory, get_expected = case
    with edgeinfer.load(directory, weights="float") as model:
        result = model.generate(EMBEDDINGS, max_new_tokens=12, temperature=0, ignore_eos=True)
    assert result.tokens == get_expected("greedy").tolist()


def test_the_reference_matches_transformers(case):
    directory, get_expected = case
    with edgeinfer.load(directory, weights="float") as model:
        decoder = model.engine.decoder
        logits = reference.run(decoder.program, decoder.build_prompt_inputs(EMBEDDINGS))["logits"]
    decoder.apply_logit_cap(logits)
    assert compute_relative_error(logits[-1], get_expected("embeddings")) < ERROR_LIMITS["float"]


def dequantize_weights(model):
    kernels = model.engine.runtime.cpu.kernels
    matrices = model.engine.runner.weights.get_host_matrices(model.checkpoint)
    return {weight: kernels.dequantize(matrix, range(weight.n)) for weight, matrix in matrices.items()}


def compute_activation_error(model, dequantized):
    """Returns the relative error of the model's logits against the float reference with `dequantized` weights."""
    decoder = model.engine.decoder
    inputs = decoder.build_prompt_inputs(EMBEDDINGS)
    expected = reference.run(decoder.program, inputs, lambda weight, start, stop: dequantized[weight][start:stop])
    decoder.apply_logit_cap(expected["logits"])
    return compute_relative_error(model.forward(EMBEDDINGS).logits, expected["logits"])


def find_inaccurate_weights(model):
    """Returns the error, by name, of each matrix that exceeds its limit. Errors are measured after smoothing."""
    matrices = model.engine.runner.weights.get_host_matrices(model.checkpoint)
    errors = {}
    for weight, values in dequantize_weights(model).items():
        scales = np.array(matrices[weight].smoothing_scales)
        weight_error = compute_relative_error(values / scales, reference.stored_rows(weight, 0, weight.n) / scales)
        if not weight_error < WEIGHT_ERROR_LIMITS[matrices[weight].format]:
            errors[weight.name] = weight_error
    return errors


def test_int4_matches_the_reference_on_dequantized_weights(case):
    directory, _ = case
    with edgeinfer.load(directory, weights="int4") as model:
        assert compute_activation_error(model, dequantize_weights(model)) < ACTIVATION_ERROR_LIMIT
        assert find_inaccurate_weights(model) == {}


def test_int4_checks_detect_a_scale_fault_that_the_golden_limit_misses(tiny_llama):
    name = "model.layers.0.mlp.down_proj.weight"
    with edgeinfer.load(tiny_llama, weights="int4") as model:
        dequantized = dequantize_weights(model)
        matrices = model.engine.runner.weights.get_host_matrices(model.checkpoint)
        (matrix,) = (matrix for weight, matrix in matrices.items() if weight.name == name)
        assert matrix.format == Format.int4
        matrix.set_input_transform(np.array(matrix.smoothing_scales, np.float32) * 1.15, None)
        assert (
            compute_relative_error(model.forward(EMBEDDINGS).logits[-1], GOLDEN_OUTPUTS["llama/embeddings"])
            < ERROR_LIMITS["int4"]
        )
        assert compute_activation_error(model, dequantized) > ACTIVATION_ERROR_LIMIT
        assert list(find_inaccurate_weights(model)) == [name]
