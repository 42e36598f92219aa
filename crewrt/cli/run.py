"""`crewrt run`."""

import io
import sys
from contextlib import redirect_stdout
from typing import Any

import click

from crewrt.cli import common


def _as_inputs(ctx: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    inputs = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (equals and name.strip()):
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE, as in topic=bees.")
        inputs[name.strip()] = value
    return inputs


@click.command()
@common.target
@click.option("--input", "-i", "inputs", metavar="NAME=VALUE", multiple=True, callback=_as_inputs, help="Repeatable.")
@click.option("--message", "-m", help="What to say, when the target is an agent.")
@common.model
@click.option("--json", "as_json", is_flag=True, help="Print the outcome as one JSON object.")
@click.option("--resume", metavar="RUN_ID", help="Continue a run that was paused, stopped or failed.")
@common.store("Where to save the run if the target has no checkpoint.  [default: .checkpoints]")
@click.option("--no-checkpoint", is_flag=True, help="Do not add a checkpoint to a target that has none.")
@common.quiet
def run(**options: Any) -> None:
    """Run a crew, an agent or a flow.

    TARGET is a project folder, a folder with agents.yaml and tasks.yaml, a Python file or a module. Add :NAME to pick
    an object, a class or a function in it, as in app.py:crew. The answer goes to standard output, and all else to
    standard error. The exit status is 3 when the run waits for a person.
    """
    from crewrt.cli.execution import Execution
    from crewrt.cli.process import plain_warnings

    if options["resume"] and (options["inputs"] or options["message"]):
        raise click.UsageError("A resumed run keeps what it was started with. Leave out --input and --message.")
    if sys.stdin and sys.stdin.isatty():
        # Ctrl-C leaves a prompt's thread reading, and Python aborts at exit if that holds a buffer's lock.
        sys.stdin = io.TextIOWrapper(io.FileIO(sys.stdin.fileno(), closefd=False), sys.stdin.encoding, "replace")
    execution = Execution(**options, out=sys.stdout)
    with redirect_stdout(sys.stderr), plain_warnings():  # what the project prints is not the answer
        status = execution.perform()
    sys.exit(status)
