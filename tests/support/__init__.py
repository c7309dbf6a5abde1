"""Helpers that test modules share. No test module imports another."""

from pathlib import Path

TESTS_DIRECTORY = Path(__file__).parents[1]
DATA_DIRECTORY = TESTS_DIRECTORY / "data"
REPOSITORY_ROOT = TESTS_DIRECTORY.parent
