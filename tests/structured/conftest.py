import pytest

from support.tool_calls import create_generators


@pytest.fixture(scope="session")
def generators(tmp_path_factory):
    return create_generators(tmp_path_factory.mktemp("tool_formats"))


@pytest.fixture
def validate():
    """jsonschema's validator. Skips the test without it or llguidance."""
    pytest.importorskip("llguidance")
    return pytest.importorskip("jsonschema").validate
