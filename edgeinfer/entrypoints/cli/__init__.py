"""The `edgeinfer` command. Each subcommand has its own module, and defers slow imports until it runs."""

import signal
import sys
import warnings
from io import TextIOWrapper
from typing import Any, NoReturn

import click

from edgeinfer.common.errors import Error
from edgeinfer.common.options import suggest_name
from edgeinfer.entrypoints.cli import terminal
from edgeinfer.entrypoints.cli.bench import bench
from edgeinfer.entrypoints.cli.chat import chat
from edgeinfer.entrypoints.cli.doctor import doctor
from edgeinfer.entrypoints.cli.embed import embed
from edgeinfer.entrypoints.cli.flags import check_flags
from edgeinfer.entrypoints.cli.pack import pack
from edgeinfer.entrypoints.cli.report import report
from edgeinfer.entrypoints.cli.run import run
from edgeinfer.entrypoints.cli.serve import serve
from edgeinfer.entrypoints.cli.verify import verify


class _MainGroup(click.Group):
    """Prints each error and warning as one line, instead of click's usage text or a Python traceback."""

    def main(self, *args: Any, **settings: Any) -> NoReturn:
        settings["standalone_mode"] = False
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # the locale's encoding may lack characters that a model generates
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                sys.exit(super().main(*args, **settings))
        except click.ClickException as error:
            terminal.write_diagnostic(error.format_message())
            sys.exit(error.exit_code)
        # click handles a closed pipe, so an OSError is a full disk or similar. `python -W error` raises warnings.
        except (Error, OSError, Warning) as error:
            terminal.write_diagnostic(str(error))
            sys.exit(1)
        except click.Abort:
            sys.exit(128 + signal.SIGINT)

    def resolve_command(
        self, context: click.Context, arguments: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Checks the name and the flags of every subcommand before it runs."""
        name, *command_arguments = arguments
        if not context.resilient_parsing:  # which shell completion sets
            if name not in self.commands:
                hint = suggest_name(name, self.commands) or "--help lists the commands"
                raise click.UsageError(f"No such command {name!r}; {hint}")
            check_flags(click.Context(self.commands[name], parent=context), command_arguments)
        return super().resolve_command(context, arguments)


def _show_warning(message: Warning | str, *details: Any, **keyword_details: Any) -> None:
    terminal.write_diagnostic(f"warning: {message}")


@click.group(cls=_MainGroup, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="edgeinfer")
@click.pass_context
def main(context: click.Context) -> None:
    """Fast language models on small machines, from the checkpoint as downloaded."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


for command in (run, chat, serve, embed, pack, verify, doctor, bench, report):
    main.add_command(command)
