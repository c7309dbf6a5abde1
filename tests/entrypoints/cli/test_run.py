"""`edgeinfer run` and `edgeinfer embed`."""

import dataclasses
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from click.testing import CliRunner, Result
from PIL import Image

import edgeinfer
from edgeinfer.common.results import Chunk, ToolCall
from edgeinfer.entrypoints.cli import main
from edgeinfer.entrypoints.cli.io import read_optional_prompt, read_prompt
from support import tiny_vision

COMMAND = [sys.executable, "-m", "edgeinfer", "run"]
GREEDY_FLAGS = ["--max-new-tokens=8", "--ignore-eos", "--temperature=0"]


@pytest.fixture(autouse=True)
def _set_default_model(tiny_llama: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("EDGEINFER_MODEL", str(tiny_llama))
    monkeypatch.chdir(tmp_path)


def invoke_run(*arguments: str, stdin: bytes = b"") -> Result:
    return CliRunner().invoke(main, ["run", *arguments], input=stdin, catch_exceptions=False)


def generate_baseline(prompt: Any, **options: Any) -> edgeinfer.Result:
    return edgeinfer.run(prompt, max_new_tokens=8, ignore_eos=True, temperature=0, **options)


def get_error_line(result: Result) -> str:
    assert result.exit_code != 0 and not result.stdout
    (line,) = result.stderr.splitlines()
    return line


def test_completion_goes_to_stdout_and_statistics_to_stderr() -> None:
    expected = generate_baseline("Hi")
    for result in (
        invoke_run("Hi", *GREEDY_FLAGS),
        invoke_run(*GREEDY_FLAGS, stdin=b"Hi\n"),
        invoke_run("-", *GREEDY_FLAGS, stdin=b"\xef\xbb\xbfHi\r\n"),
    ):
        assert (result.exit_code, result.stdout_bytes) == (0, f"{expected.text}\n".encode())
        assert result.stderr.startswith(f"{expected.stats.prompt_tokens} prompt tokens")


def test_json_output_matches_the_python_result(tiny_qwen2: Path) -> None:
    flags = ["--weights=float", "--threads=1", "--no-chat", "--logprobs=2", '--logit-bias={"65": 2.5}']
    actual = json.loads(invoke_run("Hi", "--json", f"--model={tiny_qwen2}", *GREEDY_FLAGS, *flags).stdout)
    options = {"weights": "float", "threads": 1, "chat": False, "logprobs": 2, "logit_bias": {65: 2.5}}
    expected = dataclasses.asdict(generate_baseline("Hi", model=tiny_qwen2, **options))
    assert actual.pop("stats").keys() == expected.pop("stats").keys()
    assert actual == expected


def generate_json(*arguments: str) -> dict[str, Any]:
    result = invoke_run("--json", *arguments)
    assert result.exit_code == 0, result.stderr
    output: dict[str, Any] = json.loads(result.stdout)
    return output


def test_minus_one_disables_top_k_and_the_seed() -> None:
    sampling_flags = ["Hi", "--max-new-tokens=16", "--ignore-eos", "--temperature=100"]
    unlimited = generate_json(*sampling_flags, "--seed=1", "--top-k=0")["tokens"]
    assert generate_json(*sampling_flags, "--seed=1", "--top-k", "-1")["tokens"] == unlimited
    first, second = (generate_json(*sampling_flags, "--seed", "-1")["tokens"] for _ in range(2))
    assert first != second


def test_suppression_flags_restrict_the_tokens() -> None:
    flags = ["Hi", *GREEDY_FLAGS, '--logit-bias={"65": 1000, "66": 500}']
    assert generate_json(*flags, "--suppress-tokens=[65]")["tokens"] == [66] * 8
    assert generate_json(*flags, "--no-repeat-ngram-size=1")["tokens"][:2] == [65, 66]


def test_min_new_tokens_flag_delays_the_stop_token(tiny_llama: Path) -> None:
    stop_token = int(np.ravel(json.loads((tiny_llama / "config.json").read_text())["eos_token_id"])[0])
    flags = ["Hi", "--temperature=0", f"--logit-bias={json.dumps({stop_token: 1000})}"]
    assert len(generate_json(*flags, "--min-new-tokens=3")["tokens"]) == len(generate_json(*flags)["tokens"]) + 3


def test_max_time_flag_ends_generation() -> None:
    output = generate_json("Hi", *GREEDY_FLAGS, "--max-time=0")
    assert output["finish_reason"] == "length" and len(output["tokens"]) < 8
    assert invoke_run("Hi", *GREEDY_FLAGS, "--max-time=0").exit_code == 0


def test_attention_mask_flag_drops_padding() -> None:
    embeddings = np.asarray(edgeinfer.embed("Hello", chat=False))
    np.save("padded.npy", embeddings)
    output = generate_json("--embeds=padded.npy", "--attention-mask=[0, 0, 1, 1, 1]", *GREEDY_FLAGS)
    assert (output["stats"]["prompt_tokens"], output["tokens"]) == (3, generate_baseline(embeddings[2:]).tokens)


def test_continue_final_message_flag_omits_the_generation_prompt() -> None:
    expected = generate_baseline([{"role": "user", "content": "Hi"}], continue_final_message=True).stats.prompt_tokens
    assert generate_json("Hi", "--continue-final-message", *GREEDY_FLAGS)["stats"]["prompt_tokens"] == expected
    assert expected < generate_baseline("Hi").stats.prompt_tokens


@pytest.mark.filterwarnings("default::edgeinfer.EmbeddingsWarning")
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_embeddings_warning_is_one_line_on_stderr(flags: list[str]) -> None:
    np.save("zeros.npy", np.zeros((8, 96)))
    result = invoke_run("--embeds=zeros.npy", *GREEDY_FLAGS, *flags)
    (line,) = [line for line in result.stderr.splitlines() if "prompt tokens" not in line]
    assert result.exit_code == 0 and line.startswith("edgeinfer: warning: ") and "zero" in line


@pytest.mark.filterwarnings("error::edgeinfer.EmbeddingsWarning")
def test_warning_raised_as_an_error_is_one_line() -> None:
    np.save("zeros.npy", np.zeros((8, 96)))
    assert "zero" in get_error_line(invoke_run("--embeds=zeros.npy", *GREEDY_FLAGS))


def test_flags_set_chat_template_variables(tiny_llama: Path) -> None:
    shutil.copytree(tiny_llama, "model")
    Path("model/chat_template.jinja").write_text("{{ enable_thinking }}{{ tail }}")
    flags = ["--model=model", "--no-enable-thinking", '--chat-template-kwargs={"tail": "!!"}']
    assert json.loads(invoke_run("Hi", "--json", *GREEDY_FLAGS, *flags).stdout)["stats"]["prompt_tokens"] == len(
        "False!!"
    )


def test_stop_flag_is_repeatable() -> None:
    bias = json.dumps({edgeinfer.embed("a", chat=False).ids.item(): 1000})
    actual = json.loads(
        invoke_run("Hi", "--json", *GREEDY_FLAGS, f"--logit-bias={bias}", "--stop=aaa", "--stop=b").stdout
    )
    assert (actual["text"], len(actual["tokens"]), actual["finish_reason"]) == ("", 3, "stop")


def test_embeds_flag_reads_a_batched_float16_npy() -> None:
    rows = np.asarray(edgeinfer.embed("Hi"))[None].astype(np.float16)
    np.save("rows.npy", rows)
    assert (
        json.loads(invoke_run("--embeds=rows.npy", "--json", *GREEDY_FLAGS).stdout)["tokens"]
        == generate_baseline(rows).tokens
    )


@pytest.mark.parametrize("name", ["prompt.safetensors", "prompt.npy"])
def test_embed_output_round_trips_through_run(name: str) -> None:
    completed = CliRunner().invoke(main, ["embed", "--no-chat", "-o", name, "--json"], input=b"\xef\xbb\xbfHello\r\n")
    assert json.loads(completed.stdout) == {"file": name, "rows": 5, "width": 96}
    actual = json.loads(invoke_run(f"--embeds={name}", "--json", *GREEDY_FLAGS).stdout)
    assert actual["tokens"] == generate_baseline("Hello", chat=False).tokens


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3-vl"])
def test_image_flags_and_saved_embeddings_give_equal_logprobs(architecture: str, tmp_path: Path) -> None:
    directory = tiny_vision.write_checkpoint(tmp_path / "model", architecture)
    model = f"--model={directory}"
    images = tiny_vision.IMAGES[:2]
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(f"{index}.png")
    prompt = [model, "--image=0.png", "--image=1.png", "What is this?"]
    parts = [*({"type": "image", "image": pixels} for pixels in images), {"type": "text", "text": prompt[-1]}]
    expected = dataclasses.asdict(generate_baseline([{"role": "user", "content": parts}], model=directory, logprobs=1))
    assert CliRunner().invoke(main, ["embed", *prompt, "--out=saved"]).exit_code == 0
    for arguments in (prompt, [model, "--embeds=saved"]):
        assert (
            json.loads(invoke_run(*arguments, "--json", "--logprobs=1", *GREEDY_FLAGS).stdout)["logprobs"]
            == expected["logprobs"]
        )
    assert "images took" in invoke_run(*prompt, *GREEDY_FLAGS).stderr


def test_images_precede_the_text_in_flag_order(monkeypatch: pytest.MonkeyPatch) -> None:
    for width in (5, 6):
        Image.new("RGB", (width, 1)).save(f"{width}.png")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("5.png").read_bytes())))
    (message,) = read_prompt("Hi", None, ["6.png", "-"])
    assert [part.get("text") or part["image"].size[0] for part in message["content"]] == [6, 5, "Hi"]
    assert "takes only text" in get_error_line(invoke_run("Hi", "--image=5.png"))


def test_json_flag_accepts_a_file() -> None:
    Path("bias.json").write_text('{"65": 1000}', encoding="utf-16")
    assert json.loads(invoke_run("Hi", "--json", *GREEDY_FLAGS, "--logit-bias=bias.json").stdout)["tokens"] == [65] * 8


def test_reasoning_goes_to_stderr_and_each_tool_call_has_a_line(monkeypatch: pytest.MonkeyPatch) -> None:
    calls = [ToolCall("1", "add", {"a": 1}), ToolCall("2", "now", {})]
    chunks = [
        Chunk("", [], reasoning="Hm."),
        Chunk("Wait.", []),
        Chunk("", [], tool_calls=calls),
        Chunk("", [], finish_reason="stop", stats=generate_baseline("Hi").stats),
    ]
    monkeypatch.setattr(edgeinfer.Model, "stream", lambda *_: chunks)
    result = invoke_run("Hi")
    assert result.stdout == 'Wait.\n{"name": "add", "arguments": {"a": 1}}\n{"name": "now", "arguments": {}}\n'
    assert result.stderr.startswith("Hm.\n")


class CreatesDirectoryWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return os.mkdir, ("unpickled",)


def test_npy_with_objects_is_never_unpickled() -> None:
    np.save("objects.npy", np.array([CreatesDirectoryWhenUnpickled()]))
    assert "objects.npy" in get_error_line(invoke_run("--embeds=objects.npy"))
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("length", [0, 5, 40, 200])
def test_truncated_npy_is_rejected(length: int) -> None:
    np.save("rows.npy", np.ones((2, 96)))
    os.truncate("rows.npy", length)
    assert "rows.npy is not a whole .npy" in get_error_line(invoke_run("--embeds=rows.npy"))


@pytest.mark.parametrize(
    ("rows", "expected_text"), [(np.ones((2, 97)), "width of 96"), (np.ones((1, 96), int), "int64")]
)
def test_wrong_hidden_size_or_dtype_is_rejected(rows: Any, expected_text: str) -> None:
    np.save("rows.npy", rows)
    assert expected_text in get_error_line(invoke_run("--embeds=rows.npy"))


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ([], "prompt is empty"),
        (["-"], "prompt is empty"),
        (["-", "--image=-"], "give - once"),
        (["--image=-", "--image=-"], "give - once"),
        (["-", "--embeds=rows.npy"], "not both"),
        (["Hi", "--colour"], "--colour"),
        (["Hi", "--top-k=many"], "many"),
        (["Hi", "--top-p=2", "--model=./absent"], "top_p must be"),
        (["Hi", "--logit-bias={"], "--logit-bias"),
        (["Hi", "--logprobs=1"], "--json"),
        (["Hi", "--model=./absent"], "absent"),
        (["Hi", "--weights=int3"], "int3"),
        (["Hi", "--context=4"], "context holds 4"),
        (["Hi", "--embeds=rows.npy"], "not both"),
        (["--image=a.png", "--embeds=rows.npy"], "or --image, not both"),
        (["Hi", "--image=absent.png", "--model=./absent"], "absent.png does not exist"),
        (["Hi", f"--image={__file__}"], "not an image"),
        (["Hi", "--schema=absent.json"], "neither JSON nor a readable file"),
        (["Hi", f"--schema={__file__}"], "invalid JSON"),
        (["--embeds=absent.npy"], "absent.npy does not exist"),
    ],
)
def test_error_is_one_line_on_stderr(arguments: list[str], expected_text: str) -> None:
    assert expected_text in get_error_line(invoke_run(*arguments))


def test_non_utf8_stdin_is_rejected() -> None:
    assert "encoding" in get_error_line(invoke_run(stdin=b"caf\xe9"))
    assert "standard input is not UTF-8 (it has the byte 0xff)" in get_error_line(
        invoke_run(stdin="\ufeffHi".encode("utf-16-le"))
    )


def test_dash_reads_the_prompt_from_stdin(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"One\r\nTwo\r\n")))
    assert read_optional_prompt("-", None) == "One\nTwo"


@pytest.mark.parametrize("data", [b"", b"next line\n"])
@pytest.mark.parametrize("kind", ["open pipe", "closed pipe", "file"])
def test_unused_stdin_is_reported_but_not_consumed(
    kind: str, data: bytes, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    Path("input").write_bytes(data)
    reader, writer = os.pipe()
    os.write(writer, data)
    with os.fdopen(reader) as pipe, os.fdopen(writer, "wb") as pipe_writer, Path("input").open() as file:
        if kind == "closed pipe":
            pipe_writer.close()
        monkeypatch.setattr(sys, "stdin", file if kind == "file" else pipe)
        assert read_prompt("Hi", None, []) == "Hi"
        pipe_writer.close()
        assert sys.stdin.buffer.read() == data
    assert ["was not read" in line for line in capsys.readouterr().err.splitlines()] == [True] * bool(data)


def test_closed_stdout_pipe_exits_without_a_message() -> None:
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        completed = subprocess.run([*COMMAND, "Hi", *GREEDY_FLAGS], stdout=pipe, stderr=subprocess.PIPE)
    assert (completed.returncode, completed.stderr) == (1, b"")


def test_unencodable_character_is_replaced() -> None:
    command = [*COMMAND, "Hi", *GREEDY_FLAGS, '--logit-bias={"255": 1000}']
    assert subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "latin-1"}) == b"????????\n"


def test_closed_stdin_is_an_empty_prompt() -> None:
    completed = subprocess.run(["sh", "-c", '"$@" <&-', "sh", *COMMAND], capture_output=True, text=True)
    assert completed.returncode == 2 and completed.stderr.startswith("edgeinfer: the prompt is empty")


def test_sigint_exits_with_status_130_and_no_message(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(edgeinfer.Model, "stream", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    result = invoke_run("Hi")
    assert (result.exit_code, result.output.strip()) == (130, "")
