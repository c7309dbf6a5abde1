"""`edgeinfer bench`: measures a model's speed on this machine."""

from typing import Any

import click

import edgeinfer
from edgeinfer.entrypoints.cli.flags import json_flag, load_flags, model_flag
from edgeinfer.entrypoints.cli.io import print_result


@click.command()
@model_flag
@click.option("--prompt-tokens", type=int, help="Tokens in the prefill. Default: 128.")
@click.option("--new-tokens", type=int, help="Decode steps after the prefill. Default: 32.")
@json_flag
@load_flags
def bench(source: str | None, as_json: bool, loading: dict[str, Any], **token_counts: int | None) -> None:
    """Time load, prefill and decode, and compare them with this machine's roofline."""
    given_counts = {name: count for name, count in token_counts.items() if count is not None}
    print_result(edgeinfer.bench(source, **given_counts, **loading), as_json)
