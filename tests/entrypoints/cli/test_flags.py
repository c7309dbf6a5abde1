"""The flag checks that apply to every command."""

import click
import pytest
from click.testing import CliRunner

from edgeinfer.entrypoints.cli import main

SINGLE_VALUED_FLAGS = {
    name: [flag for flag in command.params if isinstance(flag, click.Option) and not (flag.multiple or flag.is_flag)]
    for name, command in main.commands.items()
}


@pytest.fixture(autouse=True)
def _fail_if_a_command_runs(monkeypatch):
    for command in main.commands.values():
        monkeypatch.setattr(command, "callback", lambda **values: pytest.fail("the command ran"))


def get_usage_error(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("command", [name for name, flags in SINGLE_VALUED_FLAGS.items() if flags])
def test_repeated_single_valued_flag_is_a_usage_error(command):
    for flag in SINGLE_VALUED_FLAGS[command]:
        line = get_usage_error(command, flag.opts[0], "1", flag.opts[-1], "2")
        assert f"{flag.opts[-1]} is given 2 times" in line


@pytest.mark.parametrize("command", ["run", "chat", "serve", "embed", "verify", "bench", "report"])
def test_repeated_adapter_is_a_usage_error(command):
    assert "--adapter is given 2 times" in get_usage_error(command, "--adapter=a", "--threads=1", "--adapter=b")


def test_switch_with_its_negation_is_a_usage_error():
    assert "--chat/--no-chat is given 2 times" in get_usage_error("run", "--chat", "--no-chat")


def test_repeatable_flags_and_values_that_resemble_flags_are_accepted(monkeypatch):
    calls = []
    monkeypatch.setattr(main.commands["run"], "callback", lambda **values: calls.append(values))
    arguments = ["run", "--json", "--json", "--model", "a", "--stop", "--model", "--stop=b", "--", "--model"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert [(call["source"], call["stop"], call["text"]) for call in calls] == [("a", ("--model", "b"), "--model")]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run", "--modle"], "--model"),
        (["run", "--temp"], "--temperature"),
        (["run", "--max-tokens"], "--max-new-tokens"),
        (["run", "--top_k"], "--top-k"),
        (["server"], "serve"),
    ],
)
def test_typo_gets_a_suggestion(arguments, expected):
    assert get_usage_error(*arguments).endswith(f"did you mean {expected}?")


@pytest.mark.parametrize(
    "arguments",
    [
        ["embed", "--input"],
        ["run", "--no-cache"],
        ["run", "--no-stream"],
        ["run", "--min-pixels"],
        ["run", "--disable-thinking"],
        ["run", "--no-adapter"],
        ["chat", "--reset"],
        ["serve", "--allow-remote"],
        ["serve", "--prompt"],
        ["unpack"],
    ],
    ids=" ".join,
)
def test_name_with_another_meaning_is_not_suggested(arguments):
    line = get_usage_error(*arguments)
    assert arguments[-1] in line and "did you mean" not in line.lower()
