"""`edgeinfer verify`: locates the cause of wrong output."""

import sys
from typing import Any

import click

import edgeinfer
from edgeinfer.entrypoints.cli.flags import embeds_flag, image_flag, json_flag, load_flags, model_flag, prompt_flags
from edgeinfer.entrypoints.cli.io import print_result, read_optional_prompt


@click.command()
@click.argument("text", metavar="[PROMPT]", required=False)
@model_flag
@embeds_flag
@image_flag
@json_flag
@load_flags
@prompt_flags
def verify(
    text: str | None,
    source: str | None,
    embeddings_path: str | None,
    images: tuple[str, ...],
    as_json: bool,
    loading: dict[str, Any],
    options: dict[str, Any],
) -> None:
    """Compare the fast path with the float reference, layer by layer.

    It runs PROMPT with any --image, or --embeds, or else a short question and a test image. The exit status is 1 if
    the error of an op or a layer exceeds its tolerance.
    """
    prompt = read_optional_prompt(text, embeddings_path, images)
    report = edgeinfer.verify(prompt, source, **loading, **options)
    print_result(report, as_json)
    sys.exit(0 if report.ok else 1)
