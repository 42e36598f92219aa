"""`crewrt plot`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from crewrt import console
from crewrt.cli import common
from crewrt.cli.printing import print_answer


@click.command()
@common.target
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, allow_dash=True),
    help="Where to write; - is standard output.  [default: flow.html, or - with --mermaid]",
)
@click.option("--mermaid", is_flag=True, help="Write a Mermaid flowchart instead of HTML.")
def plot(target: str, output: str | None, mermaid: bool) -> None:
    """Draw a flow as one HTML file that works offline.

    TARGET is as for `crewrt run`. The flow is not run.
    """
    from crewrt.cli.targets import load_flow
    from crewrt.flow import get_flow_structure
    from crewrt.flow.plot import to_html, to_mermaid

    with redirect_stdout(sys.stderr):  # what the project prints is not the chart
        structure = get_flow_structure(load_flow(target))
    text = to_mermaid(structure) if mermaid else to_html(structure)
    output = output or ("-" if mermaid else "flow.html")
    if output == "-":
        print_answer(text)
        return
    try:
        Path(output).write_text(text, "utf-8")
    except OSError as error:
        raise click.ClickException(f"Can't write {output}: {error.strerror}. Name another file with -o.") from None
    console.write(f"Wrote {output}.\n", sys.stdout)
