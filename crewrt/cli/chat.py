"""`crewrt chat`."""

import re
import sys
from typing import Any

import click
from click.core import ParameterSource

import crewrt
from crewrt import console
from crewrt.cli import common
from crewrt.cli.printing import describe_request
from crewrt.errors import CrewrtError, HumanFeedbackPending


@click.command()
@click.argument("target")
@common.model
@click.option("--session", "session_id", metavar="ID", help="Keep the conversation under this id, and continue it.")
@common.store("Where a --session is kept.  [default: .checkpoints]")
@click.option("--input", "input_name", default="message", show_default=True, help="For a crew: the input to fill.")
def chat(target: str, model: str | None, session_id: str | None, store: str | None, input_name: str) -> None:
    """Talk to an agent or crew, a line a turn. Type /clear, /usage or /exit; Ctrl-C stops a reply."""
    import asyncio

    from crewrt.cli.contents import placeholders_in
    from crewrt.cli.targets import load_target

    partner = load_target(target, model=model)
    if "session" not in partner.accepted_options:
        raise click.UsageError(f"{target} is a {partner.run_kind}. Chat needs an agent or a crew.")
    if not session_id and click.get_current_context().get_parameter_source("store") is ParameterSource.COMMANDLINE:
        raise click.UsageError("--store needs a --session to keep there.")
    if partner.run_kind == "crew" and input_name not in (wanted := placeholders_in(partner)):
        fix = f"Add it to one, or use --input {min(wanted)}." if wanted else "Add it to one."
        console.write(
            f"Warning: no task has {{{input_name}}}, so the crew may not see what you type. {fix}\n", sys.stderr
        )
    session = crewrt.Session(session_id, store=session_id and crewrt.CheckpointConfig(store))
    with asyncio.Runner() as runner:
        while (line := _next_line()) not in (None, "/exit", "/quit"):
            try:
                if line == "/clear":
                    runner.run(session.main.clear())
                elif line == "/usage":
                    cost = runner.run(session.load()).cost
                    console.write(
                        f"{session.token_usage.total_tokens} tokens{'' if cost is None else f', ${cost:.4f}'}\n"
                    )
                elif re.match(r"/[^/\s]*(\s|$)", line):  # a path such as /etc/hosts is for the model
                    console.write("The commands are /clear, /usage and /exit.\n")
                elif line:
                    first = line if partner.run_kind == "agent" else {input_name: line}
                    runner.run(_reply(partner.stream(first, session=session, llm=model)))
            except KeyboardInterrupt:
                console.write("\n[stopped]\n")
            except HumanFeedbackPending as pending:
                asked = "\n".join(map(describe_request, pending.requests))
                console.write(f"\n{asked}\nThat turn is not finished. To answer, chat on a terminal.\n", sys.stderr)
            except CrewrtError as error:
                if not sys.stdin.isatty():
                    raise
                console.write(f"\n{error}\n", sys.stderr)


def _next_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError, KeyboardInterrupt:
        return None


async def _reply(stream: crewrt.RunStream[Any]) -> None:
    speaker = None
    async with stream as run:
        async for chunk in run:
            if chunk.type == "text" and chunk.path != speaker:
                console.write(f"{chr(10) if speaker else ''}{chunk.agent_role}: ")
                speaker = chunk.path
            elif chunk.type in ("tool_use", "reset"):
                note = (
                    f"[{chunk.tool_name} {console.shorten(chunk.arguments, 80)}]"
                    if chunk.tool_name
                    else "[starting again]"
                )
                console.write(f"{chr(10) if speaker else ''}{note}\n")
                speaker = None
            console.write(chunk.content)
    console.write("\n")
