"""`edgeinfer report`: runs all diagnostics, for a bug report about hardware that the maintainers lack."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import click

import edgeinfer
from edgeinfer.entrypoints.cli.flags import json_flag, load_flags, model_flag

# Long enough that its prefill runs on an accelerator; that of a short prompt would run on the CPU.
_PROMPT = " ".join(f"Box {number} holds {number * 7 % 11} apples." for number in range(1, 13)) + " Which holds most?"


@click.command()
@model_flag
@json_flag
@load_flags
def report(source: str | None, as_json: bool, loading: dict[str, Any]) -> None:
    """Run doctor, verify and bench, for a bug report.

    With --device, bench also runs on the CPU. A section that fails prints its error, and the others still run.
    Nothing is uploaded.
    """
    sections: dict[str, Callable[[], Any]] = {
        "doctor": edgeinfer.doctor,
        "verify": partial(edgeinfer.verify, _PROMPT, source, **loading),
        "bench": partial(edgeinfer.bench, source, **loading),
    }
    if loading.get("device", "cpu") != "cpu":
        cpu_loading: dict[str, Any] = loading | {"device": "cpu"}
        sections["bench_cpu"] = partial(edgeinfer.bench, source, **cpu_loading)
    results = {}
    failed = False
    for name, run_section in sections.items():
        if not as_json:
            click.echo(f"== {name}")  # printed first, so that the output locates a driver crash
        try:
            result = run_section()
            failed |= not getattr(result, "ok", True)
            results[name] = asdict(result)
            text = str(result)
        except edgeinfer.Error as error:
            failed = True
            results[name] = {"error": str(error)}
            text = f"failed: {error}"
        if not as_json:
            click.echo(f"{text}\n")
    if as_json:
        click.echo(json.dumps(results))
    sys.exit(int(failed))
