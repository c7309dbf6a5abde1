"""`edgeinfer run`: generates one completion."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import click

import edgeinfer
from edgeinfer.common.options import validate_options
from edgeinfer.entrypoints.cli import terminal
from edgeinfer.entrypoints.cli.flags import embeds_flag, image_flag, json_flag, load_flags, model_flag, option_flags
from edgeinfer.entrypoints.cli.io import print_result, read_prompt


@click.command()
@click.argument("text", metavar="[PROMPT]", required=False)
@model_flag
@image_flag
@embeds_flag
@json_flag
@load_flags
@option_flags
def run(
    text: str | None,
    source: str | None,
    images: tuple[str, ...],
    embeddings_path: str | None,
    as_json: bool,
    loading: dict[str, Any],
    options: dict[str, Any],
) -> None:
    """Stream one completion of PROMPT, of --embeds, or of standard input.

    Standard input is read if PROMPT is - or omitted. To ask about a file, pipe in both the question and the file.

    The completion goes to standard output, with a line of JSON for each tool call; reasoning and statistics go to
    standard error. Sampling defaults come from the checkpoint's generation_config.json.
    """
    validate_options(options)
    if "logprobs" in options and not as_json:
        raise click.UsageError("--logprobs has only JSON output; add --json")
    prompt = read_prompt(text, embeddings_path, images)

    from edgeinfer.api.loading import create_validator, load_model
    from edgeinfer.common.progress import show_progress

    with load_model(source, loading, create_validator(prompt, options, generates=True)) as model, show_progress():
        if as_json:
            print_result(model.generate(prompt, **options), as_json)
        else:
            _print_stream(model.stream(prompt, **options))


def _print_stream(chunks: Iterable[edgeinfer.Chunk]) -> None:
    """Prints the text and one JSON line per tool call to stdout, and reasoning and statistics to stderr."""
    reasoning_line_open = False
    text_line_open = False
    has_tool_calls = False
    for chunk in chunks:
        if chunk.reasoning:
            terminal.write_text(chunk.reasoning, to_stderr=True)
            reasoning_line_open = True
        if reasoning_line_open and (chunk.text or chunk.tool_calls or chunk.finish_reason):
            click.echo(err=True)
            reasoning_line_open = False
        if chunk.text:
            terminal.write_text(chunk.text)
            text_line_open = True
        for call in chunk.tool_calls:
            if text_line_open:
                click.echo()
            click.echo(json.dumps({"name": call.name, "arguments": call.arguments}))
            text_line_open = False
            has_tool_calls = True
        if chunk.stats is not None:
            click.echo(nl=text_line_open or not has_tool_calls)
            click.echo(_format_stats(chunk.stats), err=True)


def _format_stats(stats: edgeinfer.Stats) -> str:
    line = f"{stats.prompt_tokens} prompt tokens"
    if stats.prefill_s and stats.new_tokens:  # --max-time can end a request before its prefill is complete
        line += f" at {stats.prompt_tokens / stats.prefill_s:.0f}/s"
    line += f", {stats.new_tokens} new"
    if stats.decode_s:  # the prefill produces the first new token
        line += f" at {(stats.new_tokens - 1) / (stats.decode_s + stats.sample_s):.1f}/s"
    line += f", {stats.peak_rss_bytes / 2**20:.0f} MiB at peak"
    decoder_devices = dict.fromkeys(device for stage, device in stats.devices.items() if stage != "vision")
    if decoder_devices:
        line += f", on {' then '.join(decoder_devices)}"
    if "vision" in stats.devices:
        line += f"; images took {stats.vision_s:.2f} s on {stats.devices['vision']}"
    return line
