"""The command line. Commands import the runtime when they run, so that `--help` is quick."""

from typing import Any

import click

from crewrt.cli.chat import chat
from crewrt.cli.demo import demo
from crewrt.cli.digest import digest
from crewrt.cli.new import new
from crewrt.cli.plot import plot
from crewrt.cli.rules import rules
from crewrt.cli.run import run
from crewrt.cli.runs import runs
from crewrt.cli.serve import serve
from crewrt.cli.simulate import simulate
from crewrt.cli.worker import worker
from crewrt.console import printable
from crewrt.errors import CrewrtError


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CrewrtError as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(
    cls=Commands,
    commands=[chat, demo, digest, new, plot, rules, run, runs, serve, simulate, worker],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="crewrt")
def main() -> None:
    """An async-first, event-driven agent runtime."""
