import pytest

from edgeinfer.checkpoint import Config
from edgeinfer.common.errors import CheckpointError


def test_getters_return_values_or_defaults():
    config = Config({"n": 3, "on": False, "act": "silu", "null": None, "rope": {"factor": 8}}, "config.json")
    assert (config.get_size("n"), config.get_flag("on", True), config.get_string("act", "")) == (3, False, "silu")
    assert repr(config.get_section("rope").get_number("factor", 1.0)) == "8.0"
    assert (config.get_size("null", 7), config.get("null", 7), config.get_section("null").keys()) == (7, 7, [])
    assert "on" in config and "null" not in config
    assert config.keys() == ["n", "on", "act", "rope"]


@pytest.mark.parametrize(
    ("accessor", "value"),
    [
        *(("get_size", value) for value in (0, -1, 2**24 + 1, 1.5, True, "8")),
        *(("get_number", value) for value in (float("nan"), float("-inf"), 10**400, True, "1")),
        ("get_flag", 1),
        ("get_string", ["a"]),
        ("get_section", []),
    ],
)
def test_invalid_value_is_named_in_error(accessor, value):
    with pytest.raises(CheckpointError) as error_info:
        getattr(Config({"outer": {"key": value}}, "config.json").get_section("outer"), accessor)("key")
    assert str(error_info.value).startswith(f"config.json: outer: key is {repr(value)[:10]}")


def test_missing_required_key_is_named_in_error():
    with pytest.raises(CheckpointError, match=r"config\.json: hidden_size is missing"):
        Config({"hidden_size": None}, "config.json").get_size("hidden_size")


def test_size_accepts_integral_float():
    assert repr(Config({"n": 131072.0}, "").get_size("n")) == "131072"


def test_size_limit_is_configurable():
    assert Config({"n": 2**30}, "").get_size("n", limit=2**30) == 2**30
    with pytest.raises(CheckpointError, match="from 1 to 4"):
        Config({"n": 5}, "").get_size("n", limit=4)
