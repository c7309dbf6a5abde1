"""`edgeinfer serve`: an OpenAI-compatible server."""

import re
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from edgeinfer.common.options import validate_options
from edgeinfer.entrypoints.cli.flags import Command, create_option_flags, load_flags, model_flag
from edgeinfer.entrypoints.server.logs import configure_logging, log_load_progress
from edgeinfer.entrypoints.server.settings import CONFIGURABLE_OPTIONS, Settings

_DEFAULT_SETTINGS = Settings(model_names=())


def _validate_api_key(context: click.Context, flag: click.Parameter, api_key: str | None) -> str | None:
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise click.BadParameter("it is empty, or has a space or a non-ASCII character; choose another")
    return api_key


def _normalize_origins(context: click.Context, flag: click.Parameter, origins: tuple[str, ...]) -> list[str]:
    for origin in origins:
        if not re.fullmatch(r"[\w+.-]+://[^/*\s]+/?", origin):
            raise click.BadParameter(f"{origin!r} is not a single origin; give one such as http://localhost:3000")
    return [origin.lower().removesuffix("/") for origin in origins]


def _create_setting_flag(
    name: str, value_type: click.IntRange | click.FloatRange, description: str
) -> Callable[[Command], Command]:
    flag = f"--{name.replace('_', '-')}"
    default = getattr(_DEFAULT_SETTINGS, name)
    return click.option(flag, type=value_type, default=default, show_default=True, help=description)


@click.command()
@model_flag
@click.option("--host", default="127.0.0.1", show_default=True, help="Any address but loopback needs an API key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free port.")
@click.option(
    "--api-key",
    envvar="EDGEINFER_API_KEY",
    show_envvar=True,
    callback=_validate_api_key,
    help="The key that clients must send.",
)
@click.option("--name", "aliases", multiple=True, help="An alias for the model, or '*' for any. May be repeated.")
@click.option(
    "--allow-origin",
    "allowed_origins",
    multiple=True,
    callback=_normalize_origins,
    help="Allow browser requests from this origin. May be repeated.",
)
@_create_setting_flag("max_queue", click.IntRange(1), "Maximum completions running or waiting.")
@_create_setting_flag("max_body_mib", click.IntRange(1), "Maximum size of a request body.")
@_create_setting_flag("max_images", click.IntRange(0), "Maximum images in a request.")
@_create_setting_flag("grace", click.FloatRange(0), "Seconds for requests to finish after SIGTERM.")
@_create_setting_flag(
    "step_timeout", click.FloatRange(0, min_open=True), "Seconds after which /health reports an engine step as hung."
)
@load_flags
@create_option_flags(CONFIGURABLE_OPTIONS)
def serve(
    source: str | None,
    host: str,
    port: int,
    aliases: tuple[str, ...],
    loading: dict[str, Any],
    options: dict[str, Any],
    **server_settings: Any,
) -> None:
    """Serve a model to OpenAI clients.

    Sampling flags set the defaults for requests that omit them.
    """
    # This handler applies until the server installs its own. The default action would leave a download or a packed
    # copy half written, and the first process of a container would ignore the signal.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGTERM, previous_handler))

    from edgeinfer.api.loading import load, resolve_source

    try:
        from edgeinfer.entrypoints.server.process import Server, bind_socket
    except ModuleNotFoundError as error:
        hint = "run pip install '.[server]' in a clone of the repository"
        raise click.ClickException(f"serve needs {error.name}; {hint}") from None

    validate_options(options)
    source = str(resolve_source(source))
    model_name = Path(source).absolute().name if Path(source).exists() else source  # Clients never see a local path.
    settings = Settings([model_name, *aliases], default_options=options, **server_settings)
    with ExitStack() as stack:
        listener = stack.enter_context(bind_socket(host, port, has_key=settings.api_key is not None))
        stack.enter_context(configure_logging())
        with log_load_progress(model_name):
            model = stack.enter_context(load(source, **loading))
        model.engine.resolve_options(options)  # Invalid defaults would otherwise fail every request.
        Server(model, settings).run([listener])
