"""`crewrt serve`."""

import os
import sys
from typing import Any

import click

from crewrt import console
from crewrt.cli import common

BACKLOG = 4096


@click.command()
@common.target
@click.option("--port", "-p", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks one.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other needs CREWRT_TOKEN or authenticate.")
@common.store("Save the runs of whatever has no checkpoint of its own here.")
@click.option("--temporal", metavar="HOST:PORT", help="Hand runs to workers. It needs a PostgreSQL --store.")
@click.option("--task-queue", help="That of the workers.  [default: crewrt]")
@common.model
@click.option("--allow-host", "allowed_hosts", metavar="NAME", multiple=True, help="A name that clients reach it by.")
@click.option("--allow-origin", "allowed_origins", metavar="URL", multiple=True, help="A site that may call it.")
@click.option("--max-runs", type=int, help="Runs at once.  [default: 2000]")
@click.option("--max-retained", type=int, help="Ended or paused runs kept in memory.  [default: 2000]")
@click.option("--max-body-bytes", type=int, help="[default: 4194304]")
@click.option("--max-body-values", type=int, help="JSON values in a body.  [default: 100000]")
@click.option("--drain-seconds", type=float, help="How long SIGTERM waits for runs.  [default: 8]")
@click.option("--inspector/--no-inspector", default=None, help="Serve the inspector page at /.  [default: yes]")
def serve(target: str, port: int, host: str, store: str | None, model: str | None, **given: Any) -> None:
    """Serve a module's agents, crews and flows over HTTP, with an inspector page.

    TARGET is as for `crewrt run`. Each is served under the name of its variable or class, unless that begins with _
    or is left out of __all__; app.py:NAME serves one. The module may define context_for(owner), and
    authenticate(request), with which it must say in __all__ what its callers may start.
    """
    import socket

    from aiohttp import web

    from crewrt.cli.process import prepare_for_long_life
    from crewrt.cli.targets import load_app
    from crewrt.server import ServerSettings, create_app
    from crewrt.state import CheckpointConfig

    temporal, task_queue = given.pop("temporal"), given.pop("task_queue")
    if task_queue and not temporal:
        raise click.UsageError("--task-queue needs --temporal.")
    targets, functions = load_app(target, model=model, for_callers=True)
    store = store or os.environ.get("CREWRT_STORE")  # which the target's .env may have set
    for each in targets.values():
        if store and not each.checkpoint and not getattr(each, "persistence", None):
            each.checkpoint = CheckpointConfig(store)
    if temporal:
        from crewrt.distributed import Fleet

        given["fleet"] = Fleet(store, temporal, task_queue=task_queue or "crewrt")
    settings = {name: value for name, value in given.items() if value not in (None, ())}
    settings |= {**functions, "token": os.environ.get("CREWRT_TOKEN") or None}
    ServerSettings(**settings).check_reach(host)
    app = create_app(targets, **settings)
    prepare_for_long_life()
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise click.ClickException(f"Can't listen on {host}:{port}: {error.strerror}. Pick another.") from None
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

    def announce(_: str) -> None:
        console.write(f"Serving {', '.join(targets)} at {url}\n", sys.stdout)

    web.run_app(
        app,
        sock=listener,
        backlog=BACKLOG,
        print=announce,
        access_log=None,
        shutdown_timeout=1,
        handler_cancellation=True,
    )
