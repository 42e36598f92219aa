"""The arguments and options that several commands take."""

from collections.abc import Callable
from typing import Any

import click

target = click.argument("target", default=".")
model = click.option("--model", help="Use this model for every agent.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
quiet = click.option("--quiet", "-q", is_flag=True, help="Show no progress.")


def store[F: Callable[..., Any]](purpose: str, **more: Any) -> Callable[[F], F]:
    return click.option("--store", metavar="LOCATION", envvar="CREWRT_STORE", show_envvar=True, help=purpose, **more)
