"""`edgeinfer chat`."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from PIL import Image

import edgeinfer
from edgeinfer.entrypoints.cli import main
from support import tiny, tiny_vision

LETTER_BIAS = {str(token): 100 for token in range(97, 123)}  # keeps a random model's output on one line
# Sampling is on, since a random model's greedy output barely depends on earlier messages.
FLAGS = ["--threads=1", "--temperature=1", "--seed=0", f"--logit-bias={json.dumps(LETTER_BIAS)}"]


@pytest.fixture(autouse=True)
def _isolate_environment(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEINFER_MODEL", str(tiny_llama))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def generate_responses(tiny_llama):
    """A function that returns the responses of the Python API to a sequence of user messages."""
    with edgeinfer.load(tiny_llama, threads=1) as model:

        def generate_responses(*texts, system=None):
            messages = [{"role": "system", "content": system}] if system else []
            for text in texts:
                messages.append({"role": "user", "content": text})
                response = model.generate(
                    messages, max_new_tokens=40, temperature=1, seed=0, logit_bias=LETTER_BIAS
                ).text
                messages.append({"role": "assistant", "content": response})
            return [message["content"] for message in messages if message["role"] == "assistant"]

        yield generate_responses


def invoke_chat(*lines, flags=()):
    arguments = ["chat", *FLAGS, "--max-new-tokens=40", *flags]
    return CliRunner().invoke(main, arguments, input="\n".join(lines), catch_exceptions=False)


def get_error_lines(result):
    return [line for line in result.stderr.splitlines() if line.startswith("edgeinfer: ")]


def test_piped_lines_share_one_conversation_until_reset(generate_responses):
    result = invoke_chat(
        "One", "", "Two", "/undo", "//three", "/reset", "Two", "/help", "/exit", "No", flags=["--system=S"]
    )
    expected = [
        *generate_responses("One", "Two", system="S"),
        generate_responses("One", "/three", system="S")[1],
        *generate_responses("Two", system="S"),
    ]
    assert len(set(expected)) == 4
    assert (result.exit_code, result.stdout.splitlines()) == (0, expected)
    assert "/image FILE" in result.stderr


def test_saved_conversation_resumes(generate_responses, tmp_path):
    assert invoke_chat("One", "/save 'my chat.json'").exit_code == 0
    expected = generate_responses("One", "Two", "Three")
    assert expected[1:] != [*generate_responses("Two"), *generate_responses("Three")]
    assert invoke_chat("Two", "/save", flags=["--resume", "my chat.json"]).stdout.split() == expected[1:2]
    assert invoke_chat("Other", "/load my chat.json", "Three").stdout.split()[1:] == expected[2:]
    assert [path.name for path in tmp_path.iterdir()] == ["my chat.json"]  # piped input creates no history file


def test_load_and_resume_apply_the_system_flag(tmp_path):
    assert invoke_chat("One", "/save old", flags=["--system=Old"]).exit_code == 0
    turn = json.loads((tmp_path / "old").read_text())["messages"][1:]
    for flags, system in ((["--system=New"], "New"), ([], "Old")):
        invoke_chat("/load old", "/save loaded", flags=flags)
        invoke_chat("/save resumed", flags=[*flags, "--resume=old"])
        for name in ("loaded", "resumed"):
            assert json.loads((tmp_path / name).read_text())["messages"] == [
                {"role": "system", "content": system},
                *turn,
            ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_conversation_with_a_byte_order_mark_resumes(encoding, generate_responses, tmp_path):
    invoke_chat("One", "/save")
    path = tmp_path / "chat.json"
    path.write_text("\ufeff" + path.read_text(), encoding, newline="\r\n")
    result = invoke_chat("Two", "/save", flags=["--resume=chat.json"])
    assert (result.exit_code, result.stdout.split()) == (0, generate_responses("One", "Two")[1:])


def test_piped_input_accepts_a_byte_order_mark_and_rejects_utf16(generate_responses):
    def invoke_with_encoding(encoding):
        data = "\ufeff/help\r\nOne\r\n".encode(encoding)
        return CliRunner().invoke(main, ["chat", *FLAGS, "--max-new-tokens=40"], input=data, catch_exceptions=False)

    result = invoke_with_encoding("utf-8")
    assert (result.exit_code, result.stdout.split()) == (
        0,
        generate_responses("One"),
    ) and "/image FILE" in result.stderr
    for result in map(invoke_with_encoding, ("utf-16-le", "utf-16-be")):
        (line,) = result.stderr.splitlines()
        assert (result.exit_code, result.stdout) == (1, "") and "standard input is not UTF-8" in line


def test_save_without_a_path_creates_a_new_file_with_mode_0600(tmp_path):
    assert invoke_chat("One", "/save", "/reset", "Two", "/save", "Three", "/save").exit_code == 0
    saved = {path.name: json.loads(path.read_text())["messages"] for path in tmp_path.iterdir()}
    user_texts = {name: [message["content"] for message in messages[::2]] for name, messages in saved.items()}
    assert user_texts == {"chat.json": ["One"], "chat-2.json": ["Two", "Three"]}
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_control_characters_are_escaped_only_on_a_terminal(monkeypatch):
    chunks = [edgeinfer.Chunk("", [1], reasoning="\x9b2J"), edgeinfer.Chunk("a\t\x1b]0;b\x07\r\n", [2])]
    monkeypatch.setattr(edgeinfer.Model, "stream", lambda *_, **__: (chunk for chunk in chunks))
    assert invoke_chat("Hi").stdout_bytes == b"a\t\x1b]0;b\x07\r\n\n"
    fake_terminal = SimpleNamespace(isatty=lambda: True)
    monkeypatch.setattr(
        "edgeinfer.entrypoints.cli.terminal.sys", SimpleNamespace(stdout=fake_terminal, stderr=fake_terminal)
    )
    result = invoke_chat("Hi")
    assert (result.stdout, result.stderr) == ("a\t\\x1b]0;b\\x07\n\n", "\x1b[2m\\x9b2J\x1b[0m\n")


def test_image_is_attached_to_the_next_message_and_saved(tmp_path):
    directory = tiny_vision.write_checkpoint(tmp_path / "vision", "smolvlm")
    pixels = tiny_vision.IMAGES[0]
    with edgeinfer.load(directory, threads=1) as model:
        options = {"max_new_tokens": 40, "temperature": 1, "seed": 0, "logit_bias": LETTER_BIAS}
        messages = tiny_vision.make_messages(pixels, text="One")
        first = model.generate(messages, **options).text
        turn = [{"role": "assistant", "content": first}, {"role": "user", "content": "Two"}]
        second = model.generate(messages + turn, **options).text
        assert first != model.generate("One", **options).text
    Image.fromarray(pixels).save("my photo.png")
    assert invoke_chat(r"/image my\ photo.png", "One", "/save", flags=[f"--model={directory}"]).stdout.split() == [
        first
    ]
    (tmp_path / "my photo.png").unlink()
    assert invoke_chat("Two", flags=[f"--model={directory}", "--resume=chat.json"]).stdout.split() == [second]


def test_version_1_file_resumes(generate_responses, tmp_path):
    first, second = generate_responses("One", "Two")
    turn = [{"role": "user", "content": [{"type": "text", "text": "One"}]}, {"role": "assistant", "content": first}]
    (tmp_path / "v1").write_text(json.dumps({"format": "edgeinfer-chat", "version": 1, "messages": turn}))
    assert invoke_chat("Two", flags=["--resume=v1"]).stdout.split() == [second]


def test_invalid_line_prints_one_error_and_keeps_the_conversation(generate_responses, tmp_path):
    Image.new("RGB", (8, 8)).save("dot.png")
    local_file_messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "dot.png"}}]}]
    (tmp_path / "notes").write_text("unrelated")
    (tmp_path / "edited").write_text('{"format": "edgeinfer-chat",\n"version": 1 "messages": []}')
    (tmp_path / "newer").write_text(json.dumps({"format": "edgeinfer-chat", "version": 2}))
    (tmp_path / "local_file").write_text(
        json.dumps({"format": "edgeinfer-chat", "version": 1, "messages": local_file_messages})
    )
    invalid_lines = {
        "/imgae": "did you mean /image?",
        "/image": "takes FILE",
        "/reset now": "takes no argument",
        "/image absent.png": "does not exist",
        "/image notes": "not an image",
        "/image dot.png": "vision model",
        "/save notes": "not a saved conversation",
        "/save notes/chat": "cannot be written",
        "/load absent": "does not exist",
        "/load " + "x" * 300: "",
        "/load notes": "not a complete saved conversation",
        "/load newer": "version 2",
        "/load local_file": "messages[0] is invalid",
        "/load edited": "line 2 column",
        "x" * 600: "/undo or /reset",
    }
    result = invoke_chat("One", *invalid_lines, "Two")
    assert (result.exit_code, result.stdout.split()) == (1, generate_responses("One", "Two"))
    for line, expected_text in zip(get_error_lines(result), invalid_lines.values(), strict=True):
        assert expected_text in line
    assert (tmp_path / "notes").read_text() == "unrelated"


def test_no_command_that_discards_messages_is_suggested():
    names = ["/set", "/rest", "/resume", "/retry", "/redo", "/unload", "/download", "/laod", "/edit", "/exti", "/clear"]
    lines = get_error_lines(invoke_chat(*names))
    assert lines == [f"edgeinfer: {name} is not a command; /help lists them" for name in names]


def test_terminal_supports_editing_history_and_interrupting_generation(tmp_path):
    directory = tiny.write_checkpoint(tmp_path / "long_context", tiny.LLAMA | {"max_position_embeddings": 2**20})
    history = tmp_path / "state/edgeinfer/history"
    history.parent.mkdir(parents=True)
    history.touch(0o644)
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "edgeinfer", "chat", f"--model={directory}", *FLAGS]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}

    def wait_for_output(expected):
        output = b""
        while expected not in output:
            assert select.select([master_fd], [], [], 120)[0], output
            output += os.read(master_fd, 1)

    def type_keys(keys):
        wait_for_output(b"\x1b[?2004h")  # the line editor enables bracketed paste when it is ready
        os.write(master_fd, keys)

    with subprocess.Popen(command, stdin=slave_fd, stdout=subprocess.PIPE, stderr=slave_fd, env=environment) as process:
        try:
            type_keys(b"dropped\x03")
            for keys in (b"ello\x01H\x05\x1b\rthere\r", b"\x1b[A again\r"):  # Home, End, Alt-Enter; then Up
                type_keys(keys)
                assert process.stdout.read(5).isalpha()
                process.send_signal(signal.SIGINT)
                process.stdout.readline()
                wait_for_output(b"Stopped.")
            type_keys(b"/save\r")
            type_keys(b"\x04")
            assert process.wait() == 0
        finally:
            process.kill()
            os.close(master_fd)
            os.close(slave_fd)
    texts = [message["content"] for message in json.loads((tmp_path / "chat.json").read_text())["messages"]]
    assert texts[::2] == ["Hello\nthere", "Hello\nthere again"] and all(map(str.isalpha, texts[1::2]))
    assert "+Hello" in history.read_text() and history.stat().st_mode & 0o777 == 0o600
