"""The engine reports the progress of prefill and image encoding."""

from types import SimpleNamespace

import pytest

import edgeinfer
from edgeinfer.common import progress
from support import tiny_vision


@pytest.fixture
def reports(monkeypatch):
    """The (completed, total) pairs reported for each task."""
    recorded = {progress.PREFILL: [], progress.IMAGE_ENCODING: []}
    display = SimpleNamespace(update=lambda task, completed, total: recorded[task].append((completed, total)))
    monkeypatch.setattr(progress, "_display", display)
    return recorded


def assert_runs_from_zero_to_total(pairs):
    assert pairs == sorted(pairs)
    assert pairs[0][0] == 0 and pairs[-1][0] >= pairs[-1][1] > 0


def test_prefill_reports_each_step(tiny_llama, reports):
    with edgeinfer.load(tiny_llama, threads=1) as model:
        model.generate([7] * 400, max_new_tokens=2)
    assert_runs_from_zero_to_total(reports[progress.PREFILL])
    assert reports[progress.PREFILL][0] == (0, 400)


def test_image_encoding_reports_each_tile(tmp_path, reports):
    with edgeinfer.load(tiny_vision.write_checkpoint(tmp_path / "model", "smolvlm"), threads=1) as model:
        model.embed(tiny_vision.make_messages(tiny_vision.IMAGES[0]))
    assert_runs_from_zero_to_total(reports[progress.IMAGE_ENCODING])
