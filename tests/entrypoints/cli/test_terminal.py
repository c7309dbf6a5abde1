"""Notices and progress bars that the commands show only on a terminal."""

import os
import pty
import select
import subprocess
import sys

import pytest
from click.testing import CliRunner

import edgeinfer
from edgeinfer.common import progress
from edgeinfer.entrypoints.cli import main

TIMEOUT_SECONDS = 120


def test_run_without_a_prompt_announces_stdin_before_loading(tmp_path):
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "edgeinfer", "run", f"--model={tmp_path / 'absent'}"]
    with subprocess.Popen(command, stdin=slave_fd, stderr=subprocess.PIPE, bufsize=0) as process:
        try:
            assert select.select([process.stderr], [], [], TIMEOUT_SECONDS)[0]
            assert b"reading the prompt from standard input" in process.stderr.readline()
            os.write(master_fd, b"Hi\n\x04")
            assert process.wait(TIMEOUT_SECONDS) == 1 and b"absent" in process.stderr.read()
        finally:
            process.kill()
            os.close(master_fd)
            os.close(slave_fd)


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.parametrize(
    ("arguments", "method_name"),
    [
        (["run", "--max-new-tokens=1"], "stream"),
        (["run", "--max-new-tokens=1", "--json"], "generate"),
        (["chat", "--max-new-tokens=1"], "stream"),
        (["embed", "-o", "prompt.npy"], "embed"),
    ],
)
def test_progress_is_shown_only_on_a_terminal(arguments, method_name, is_terminal, tiny_llama, tmp_path, monkeypatch):
    original_method = getattr(edgeinfer.Model, method_name)

    def call_with_progress(*args, **options):
        progress.report_progress(progress.IMAGE_ENCODING, 3, 17)
        progress.report_progress(progress.IMAGE_ENCODING, 17, 17)
        return original_method(*args, **options)

    def load_with_stderr_patched(*args, **settings):
        sys.stderr.isatty = lambda: is_terminal  # CliRunner creates this stream for one invocation
        return original_load(*args, **settings)

    original_load = edgeinfer.api.loading.load_model
    monkeypatch.setattr(edgeinfer.api.loading, "load_model", load_with_stderr_patched)
    monkeypatch.setattr(edgeinfer.Model, method_name, call_with_progress)
    monkeypatch.setattr(progress, "TASK_DELAY_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, [*arguments, f"--model={tiny_llama}", "--threads=1"], input="Hi")
    assert result.exit_code == 0
    assert ("3/17" in result.stderr) == is_terminal and "3/17" not in result.stdout
