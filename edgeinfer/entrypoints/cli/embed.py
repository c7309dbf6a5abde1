"""`edgeinfer embed`: saves a prompt's input embeddings, for generation on this machine or another."""

import json
from typing import Any

import click

from edgeinfer.common.filesystem import check_overwrite, parse_path
from edgeinfer.common.options import validate_options
from edgeinfer.entrypoints.cli.flags import image_flag, json_flag, load_flags, model_flag, prompt_flags
from edgeinfer.entrypoints.cli.io import read_prompt


@click.command()
@click.argument("text", metavar="[PROMPT]", required=False)
@click.option(
    "-o",
    "--out",
    "--output",
    "output_file",
    metavar="FILE",
    required=True,
    type=click.Path(dir_okay=False, readable=False),
    help="The file to write, such as prompt.safetensors. A .npy file holds only the embedding matrix. "
    "An existing file must be empty or have the same format.",
)
@model_flag
@image_flag
@json_flag
@load_flags
@prompt_flags
def embed(
    text: str | None,
    output_file: str,
    source: str | None,
    images: tuple[str, ...],
    as_json: bool,
    loading: dict[str, Any],
    options: dict[str, Any],
) -> None:
    """Save the embeddings of PROMPT, or of standard input, and of any images, for `run --embeds`."""
    from edgeinfer.api.loading import create_validator, load_model
    from edgeinfer.common.progress import show_progress
    from edgeinfer.embeddings.storage import select_file_format

    validate_options(options)
    output_path = parse_path(output_file)
    check_overwrite(output_path, select_file_format(output_path))  # before the slow model load
    prompt = read_prompt(text, None, images)
    with load_model(source, loading, create_validator(prompt, options, generates=False)) as model, show_progress():
        embeddings = model.embed(prompt, **options)
    embeddings.save(output_path)
    token_count, hidden_size = embeddings.shape
    if as_json:
        click.echo(json.dumps({"file": output_file, "rows": token_count, "width": hidden_size}))
    else:
        click.echo(f"{click.format_filename(output_file)}: {token_count} embeddings of size {hidden_size}")
