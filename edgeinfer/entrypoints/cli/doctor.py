"""`edgeinfer doctor`: reports this machine's hardware and configuration."""

import click

import edgeinfer
from edgeinfer.entrypoints.cli.flags import json_flag
from edgeinfer.entrypoints.cli.io import print_result


@click.command()
@json_flag
def doctor(as_json: bool) -> None:
    """Describe this machine, and the settings that reduce its speed.

    It changes no setting.
    """
    print_result(edgeinfer.doctor(), as_json)
