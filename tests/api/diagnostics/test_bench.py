"""`edgeinfer.bench`, with a fake clock that advances each time it is read."""

import itertools
import json

import pytest
from click.testing import CliRunner

import edgeinfer
from edgeinfer import _core
from edgeinfer.api.diagnostics import bench
from edgeinfer.decoding import output_processor
from edgeinfer.engine import core
from edgeinfer.entrypoints.cli import main
from support import tiny

# Two layers of q and o, k and v, gate and up, and down. In memory, each dimension is padded to a multiple of 64.
MACS = 2 * (2 * 96 * 96 + 2 * 48 * 96 + 3 * 136 * 96)
INT8_LAYER_BYTES = 2 * (2 * 128 * 128 + 2 * 64 * 128 + 3 * 192 * 128)
HEAD_BYTES = tiny.VOCAB_SIZE * 2 * 66


@pytest.fixture(autouse=True)
def fake_machine(monkeypatch):
    monkeypatch.setattr(_core, "measure_roofline", lambda kernels, pool: (1e6, 4e8))
    monkeypatch.setattr(output_processor, "perf_counter", itertools.count().__next__)
    monkeypatch.setattr(core, "perf_counter", itertools.count(0, 0.5).__next__)  # a step takes two ticks
    monkeypatch.setattr(bench, "perf_counter", itertools.count().__next__)


def test_rates_and_ceilings_follow_from_timings_and_weight_sizes(tiny_llama):
    report = edgeinfer.bench(tiny_llama, prompt_tokens=50, new_tokens=4, threads=1)
    assert (report.weights, report.threads, report.load_s) == ("int8", 1, 1)
    assert report.weight_bytes == INT8_LAYER_BYTES + HEAD_BYTES < report.peak_rss_bytes
    assert report.prefill == bench.Speed(50, 50, 4e8 / MACS)
    assert report.decode == bench.Speed(4, 4 / (4 + 5), 1e6 / report.weight_bytes)  # four steps and five samples


def test_the_decode_ceiling_excludes_the_embedding_table(tiny_llama):
    report = edgeinfer.bench(tiny_llama, weights="int4")
    assert report.decode.ceiling == 1e6 / (report.weight_bytes - tiny.VOCAB_SIZE * 2 * 33)


@pytest.mark.parametrize(("tick", "rounds"), [(0.01, 7), (10, 1)])
def test_a_slow_machine_runs_one_round(tick, rounds, tiny_llama, monkeypatch):
    prompts = []
    generate = edgeinfer.Model.generate

    def record_prompt(model, prompt, **options):
        prompts.append(tuple(prompt))
        return generate(model, prompt, **options)

    monkeypatch.setattr(bench, "perf_counter", itertools.count(0, tick).__next__)
    monkeypatch.setattr(edgeinfer.Model, "generate", record_prompt)
    edgeinfer.bench(tiny_llama)
    assert len({prompt for prompt in prompts if len(prompt) == 128}) == rounds


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt_tokens": 0}, "prompt_tokens is 0"),
        ({"new_tokens": 1.5}, "new_tokens is 1.5"),
        ({"context": 160}, "context of 160"),
        ({"thread": 1}, "threads"),
    ],
)
def test_invalid_arguments_are_rejected(settings, message, tiny_llama):
    with pytest.raises(edgeinfer.Error, match=message):
        edgeinfer.bench(tiny_llama, **settings)


def test_the_command_prints_text_and_json(tiny_llama):
    command = ["bench", f"--model={tiny_llama}", "--prompt-tokens=20", "--new-tokens=2"]
    report = json.loads(CliRunner().invoke(main, [*command, "--weights=float", "--json"]).stdout)
    assert report["prefill"] == {"tokens": 20, "tokens_per_second": 20, "ceiling": None}
    assert (
        f"20.0 tokens/s over 20, 1% of the ceiling of {4e8 / MACS:,.1f}\n" in CliRunner().invoke(main, command).stdout
    )
