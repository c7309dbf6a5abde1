"""Checks the manual's links, commands, quoted messages and generated tables, and runs its examples."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edgeinfer import load
from edgeinfer.entrypoints.cli import main
from edgeinfer.models.registry import MODEL_SPECS, ModelSpec
from edgeinfer.weights import calibration_image
from support import tiny
from support.servers import run_server_process

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target


def test_every_command_parses():
    script = "".join(block for page in PAGES for block in read_code_blocks(page, "sh"))
    commands = re.findall(r"(?:^| )edgeinfer ([^<>#\n]+)", script, re.MULTILINE)
    assert len(commands) > 20
    for name, *arguments in map(shlex.split, commands):
        main.commands[name].make_context(name, arguments)


def test_troubleshooting_quotes_existing_messages():
    source = "".join(path.read_text() for path in ROOT.glob("edgeinfer/**/*.py"))
    table = (ROOT / "docs/troubleshooting.md").read_text().partition("## Messages")[2].partition("## ")[0]
    quoted = re.findall("`(.+?)`", "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert quoted and [phrase for phrase in quoted if phrase not in source] == []


def test_install_commands_do_not_need_pypi():
    paths = [*PAGES, *ROOT.glob("edgeinfer/**/*.py")]
    pypi_requirement = re.compile(r"edgeinfer\[|pip install ['\"]?edgeinfer\b(?!-)")
    assert [path.name for path in paths if pypi_requirement.search(path.read_text())] == []


def test_performance_page_matches_the_results_file(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/publish_results.py", "--check"]
    subprocess.run(command, check=True)

    lines = (ROOT / "benchmarks/results.jsonl").read_text().splitlines()
    newer_measurement = json.loads(lines[-1]) | {"commit": "0000000"}
    results_path = tmp_path / "results.jsonl"
    results_path.write_text("\n".join([*lines, json.dumps(newer_measurement)]))
    stale = subprocess.run([*command, "--results", results_path], capture_output=True, text=True)
    assert stale.returncode == 1 and "performance.md is out of date" in stale.stderr


def test_example_architecture_loads_and_runs(tmp_path, monkeypatch):
    names = dict(vars(sys.modules["edgeinfer.models.qwen3"]))
    exec(*read_code_blocks("docs/adding-an-architecture.md", "python"), names)
    monkeypatch.setitem(MODEL_SPECS, "example", ModelSpec(names["example"]))
    config = tiny.CONFIGS["qwen3"]
    tensors = {name: values for name, values in tiny.make_tensors(config).items() if "k_norm" not in name}
    with load(tiny.write_checkpoint(tmp_path, config | {"model_type": "example"}, tensors), threads=1) as model:
        assert model.forward([1, 2, 3]).logits.shape == (3, tiny.VOCAB_SIZE)


@pytest.fixture
def run_command(tmp_path):
    """Returns a function that runs a command in a directory with a photo.jpg, with `SMALLEST_MODEL` as the default."""
    calibration_image.make_calibration_image().rgb().resize((320, 240)).save(tmp_path / "photo.jpg")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"EDGEINFER_MODEL": SMALLEST_MODEL, "PATH": path}
    return lambda *command: subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).strip()


@pytest.mark.real
@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/sessions.md", "docs/structured.md"])
def test_python_examples(run_command, page):
    preamble = "import edgeinfer; model = edgeinfer.load()\n" if page == "docs/structured.md" else ""
    assert run_command(
        sys.executable, "-c", preamble + "\n".join(read_code_blocks(page, "python")) + "print('end')"
    ).endswith("end")


@pytest.mark.real
def test_embeddings_examples(run_command):
    """`Model.embed` replaces the example that needs transformers."""
    replacement = """
embeddings = model.embed(chat, split_images=False)
inputs_embeds, rows = embeddings.rows[None], embeddings.rows[embeddings.ids < 0]
"""
    script = "\n".join(
        replacement if "import torch" in block else block for block in read_code_blocks("docs/embeddings.md", "python")
    )
    assert run_command(sys.executable, "-c", script).splitlines()[-1].startswith("median 0.000, worst 0.000")


@pytest.mark.real
def test_server_examples(capsys):
    with run_server_process(SMALLEST_MODEL, "--max-new-tokens=8") as client:
        script = "\n".join(read_code_blocks("docs/server.md", "python")).replace(":8000/", f":{client.port}/")
        exec(script, {"rows": np.full((3, 576), 0.1, np.float32)})
        assert client.get_metric("requests_total", status="200") == 3
    assert capsys.readouterr().out.strip()


@pytest.mark.real
def test_readme_image_command(run_command):
    (command,) = (
        line for block in read_code_blocks("README.md", "sh") for line in block.splitlines() if "--image" in line
    )
    assert len(run_command("bash", "-c", command).split()) > 1


@pytest.mark.real
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_example_scripts(run_command, script):
    assert run_command(sys.executable, script, "photo.jpg")
