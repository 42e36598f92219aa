"""`crewrt digest`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

import crewrt
from crewrt import console
from crewrt.cli import common
from crewrt.cli.printing import command_line, print_answer
from crewrt.errors import CheckpointError, ConfigurationError, CrewrtError

if TYPE_CHECKING:
    from crewrt.runtime.stream import RunStream

LARGEST_PIPED = 100 * 2**20

_COUNT = click.IntRange(min=1)


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option(
    "--template",
    "-t",
    type=click.Choice(["facts", "compress", "semantic", "minutes"]),
    help="[default: compress, unless there is a prompt]",
)
@click.option("--prompt", "-p", help="What to do with each chunk. With a template, it is added to that.")
@click.option("--reduce-prompt", help="How to merge the digests.")
@click.option("--each", is_flag=True, help="Print each chunk's digest, and merge nothing.")
@click.option("--model", help="By default the configured model.")
@click.option(
    "--by", type=click.Choice(["tokens", "lines", "paragraphs", "pages", "characters"]), help="[default: tokens]"
)
@click.option("--size", type=_COUNT, help="How many of them make a chunk.  [default: 2000 tokens]")
@click.option("--overlap", type=click.IntRange(min=0), help="How many of them the next chunk repeats.")
@click.option("--skip-picture-pages", is_flag=True, help="Leave out a PDF's pages that have a picture and no text.")
@click.option("--concurrency", type=_COUNT, help="Model calls at a time.  [default: 8]")
@click.option("--resume", metavar="RUN_ID", help="Continue a run. Give the same file, prompts and chunking.")
@common.store("Where to save the run.  [default: .checkpoints]")
@click.option("--no-checkpoint", is_flag=True, help="Do not save the run.")
@common.quiet
def digest(**options: Any) -> None:
    """Digest a text or PDF FILE of any length. With - as FILE, text is read from standard input.

    The digest goes to standard output, and all else to standard error.
    """
    from crewrt.cli.process import FAILED, INTERRUPTED, plain_warnings, run_until_stopped
    from crewrt.documents import DocumentError

    if options["each"] and options["reduce_prompt"]:
        raise click.UsageError("--each merges nothing, so it takes no --reduce-prompt.")
    if options["resume"] and options["no_checkpoint"]:
        raise click.UsageError("--resume needs the saved run. Leave out --no-checkpoint.")
    job = _job(options)
    run = job.resume_stream(options["resume"]) if options["resume"] else job.stream()
    with plain_warnings():
        # Counting reads the whole file, so a bad one is refused before any model is paid.
        total = sum(1 for _ in job.mapper.loader.chunks())
        try:
            output = run_until_stopped(_follow(run, total, options))
        except KeyboardInterrupt:
            console.write(f"Stopped.\n{_how_to_resume(run, options)}", sys.stderr)
            sys.exit(INTERRUPTED)
        except ConfigurationError, CheckpointError, DocumentError:
            raise
        except CrewrtError as error:
            console.write(f"Error: {error}\n{_how_to_resume(run, options)}", sys.stderr)
            sys.exit(FAILED)
    if options["each"]:
        print_answer("\n".join(f"[{at}]\n{text.strip()}\n" for at, text in zip(output.locations, output, strict=True)))
    else:
        print_answer(output.raw.strip() + "\n")
    if not options["quiet"]:
        usage = output.token_usage
        console.write(f"{usage.successful_requests} model calls, {usage.total_tokens} tokens\n", sys.stderr)


def _loader(options: dict[str, Any]) -> Any:
    from crewrt.documents import DocumentError, FileLoader, StringLoader

    file, cut = options["file"], {"by": options["by"] or "tokens", "size": options["size"]}
    cut["overlap"] = options["overlap"] or 0
    if file != "-" and os.path.isfile(file):
        return FileLoader(file, **cut, skip_picture_pages=options["skip_picture_pages"])
    with click.open_file(file, "rb") as pipe:  # it can be read only once
        data = pipe.read(LARGEST_PIPED + 1)
    if len(data) > LARGEST_PIPED:
        raise DocumentError(
            f"The piped input is over the limit of {LARGEST_PIPED >> 20} MB. Save it to a file, which may be any size."
        )
    try:
        return StringLoader(data.decode(), **cut, name="The piped input")
    except UnicodeDecodeError:
        raise DocumentError("The piped input is not UTF-8 text. Give a PDF by its file's name.") from None


def _job(options: dict[str, Any]) -> Any:
    from crewrt.documents import MapLLM

    checkpoint = None if options["no_checkpoint"] else crewrt.CheckpointConfig(options["store"])
    mapper = MapLLM(_loader(options), llm=options["model"], checkpoint=checkpoint)
    if options["concurrency"]:
        mapper.max_concurrency = options["concurrency"]
    mapper.model  # noqa: B018 - says that no model is set before a run is saved
    template = options["template"] or (None if options["prompt"] else "compress")
    if options["each"]:
        return mapper.mapping(options["prompt"], template=template)
    return mapper.reducing(options["prompt"], options["reduce_prompt"], template=template)


async def _follow(run: "RunStream[Any]", total: int, options: dict[str, Any]) -> Any:
    async with run:
        if options["quiet"]:
            return await run.result()
        console.write(
            f"{options['file']}: {total} {'chunk' if total == 1 else 'chunks'}, run {run.run_id}\n", sys.stderr
        )
        begun, working = 0, set()  # a resumed run announces only what is left, so the rest is inferred
        with _progress(total) as show:
            event: Any
            async for event in run.events():
                if event.type == "chunk_started":
                    begun = max(begun, event.index + 1)
                    working.add(event.index)
                elif event.type == "chunk_completed":
                    working.discard(event.index)
                    show("Reading", begun - len(working))
                elif event.type == "step_started" and "/merge:" in event.path:
                    show("Merging", total)
        return await run.result()


@contextmanager
def _progress(total: int) -> Iterator[Callable[[str, int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(file=sys.stderr), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Reading", total=total)
        yield lambda doing, done: bar.update(task, description=doing, completed=done)


def _how_to_resume(run: "RunStream[Any]", options: dict[str, Any]) -> str:
    if options["no_checkpoint"]:
        return ""
    command = command_line("digest", options["file"], options={**options, "file": None, "resume": run.run_id})
    return f"To continue:\n  {command}\n"
