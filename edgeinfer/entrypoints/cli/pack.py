"""`edgeinfer pack`: writes a quantized model directory to copy to a board."""

import json
from typing import Any

import click

import edgeinfer
from edgeinfer.entrypoints.cli.flags import json_flag, pack_flags


@click.command()
@click.argument("source", metavar="MODEL")
@click.argument("output_directory", metavar="OUT")
@click.option("--vision/--no-vision", default=True, help="Include the image encoder, if there is one. Default: on.")
@json_flag
@pack_flags
def pack(source: str, output_directory: str, vision: bool, as_json: bool, loading: dict[str, Any]) -> None:
    """Quantize MODEL into the new directory OUT, which loads on any processor."""
    directory = edgeinfer.pack(source, output_directory, vision=vision, **loading)
    total_bytes = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    if as_json:
        click.echo(json.dumps({"folder": str(directory), "bytes": total_bytes}))
    else:
        click.echo(f"{directory}: {total_bytes / 2**20:,.1f} MiB")
