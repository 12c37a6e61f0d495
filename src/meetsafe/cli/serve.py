import os
import signal
import socket
from pathlib import Path
from typing import Any

import click

import meetsafe
from meetsafe.cli.options import exact_option, guard_options
from meetsafe.cli.terminal import Command, printable
from meetsafe.service.limits import MEBIBYTE, Limits
from meetsafe.support.feedback import needing_extra

TOKEN, OPERATOR_TOKEN = "MEETSAFE_TOKEN", "MEETSAFE_OPERATOR_TOKEN"
COUNT = click.IntRange(1)


@click.command(cls=Command)
@click.argument("guard_file", metavar="GUARD", type=Path)
@click.option("--host", default="127.0.0.1", help=f"Unless it is loopback, set {TOKEN}.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), help="0 takes a free one.")
@click.option(
    "--scores/--no-scores",
    default=None,
    help="Scores help an attacker who can query them.  [default: only on loopback]",
)
@click.option("--max-body", default=Limits.body // MEBIBYTE, type=COUNT, help="MiB in a request.")
@click.option("--max-images", default=Limits.images, type=COUNT, help="Images in a request.")
@click.option("--max-pixels", default=Limits.pixels, type=COUNT, help="Pixels in an image.")
@click.option(
    "--queue", default=Limits.queue, type=COUNT, help="Open requests; any more get a 503."
)
@click.option(
    "--max-trials",
    default=Limits.trials,
    type=click.IntRange(0),
    help="Images an hour that may be tried on the page without counting as traffic.",
)
@exact_option
@guard_options
def serve(
    guard_file: Path,
    host: str,
    port: int,
    scores: bool | None,
    max_body: int,
    max_images: int,
    max_pixels: int,
    queue: int,
    max_trials: int,
    **options: Any,
) -> None:
    """Answer POST /v1/scan with a guard's verdicts.

    The page at / shows the traffic and lets you try images. The API's description is at /docs. If
    MEETSAFE_TOKEN is set, clients must send it as `Authorization: Bearer TOKEN`. Whoever sends
    MEETSAFE_OPERATOR_TOKEN instead also sees what --no-scores hides.

    \b
    Example:
      meetsafe serve guard.safetensors --port 8000
      curl -F image=@photo.jpg localhost:8000/v1/scan
    """
    with needing_extra("serve"):
        import uvicorn

        from meetsafe.guard.core import judge_of
        from meetsafe.service.access import is_loopback
        from meetsafe.service.app import create_app
        from meetsafe.service.connections import HeaderTimeoutProtocol

    token, operator_token = (os.environ.get(name, "").strip() for name in (TOKEN, OPERATOR_TOKEN))
    if not token and not is_loopback(host):
        raise ValueError(f"serving on {host!r} needs a token; put a long random one in {TOKEN}")
    guard = meetsafe.load(guard_file, **options)
    limits = Limits(max_body * MEBIBYTE, max_images, max_pixels, queue, max_trials)
    shown = is_loopback(host) if scores is None else scores
    app = create_app(guard, token=token, operator_token=operator_token, scores=shown, limits=limits)
    # Warm up, so that the first request does not wait while the model is optimised.
    (judge := judge_of(guard)).verdict(judge.scorer.classifier.probe())
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with socket.create_server((host, port), family=family) as listener:
        # Connections inherit this. It stops Nagle's algorithm from delaying each reply's body.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            app, http=HeaderTimeoutProtocol, ws="none", access_log=False, log_level="warning"
        )
        server = uvicorn.Server(config)
        # Uvicorn raises the signal again after it has shut down. Handling it gives status 0.
        signal.signal(signal.SIGTERM, server.handle_exit)
        click.echo(printable(f"Serving on http://{name}:{listener.getsockname()[1]}"), err=True)
        server.run([listener])
