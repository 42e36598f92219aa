"""`crewrt rules`: draft, review, publish and search the rules in a git repository."""

from collections.abc import Callable, Coroutine, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from crewrt import console
from crewrt.cli import common
from crewrt.cli.printing import print_answer, print_json, print_listing

if TYPE_CHECKING:
    from crewrt.rules import PullRequest, Rule, RulesWorkflow

_STATUSES = ("editing", "validating", "published")
_message = click.option("--message", "-m", help="The commit's subject.")
_reviewer = click.option("--reviewer", required=True, help="Your name, as the request has it.")


@click.group()
def rules() -> None:
    """Draft, review, publish and search the rules in a git repository."""


def on_repository(command: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """Give an async command the `--repo` option, and that repository's workflow as its first argument."""

    @click.option("--repo", "-C", default=".", envvar="CREWRT_RULES", show_envvar=True, help="The repository's folder.")
    @wraps(command)
    def run(repo: str, embedder: str | None = None, **options: Any) -> None:
        import asyncio

        from crewrt.rules import RulesWorkflow

        async def opened() -> None:
            await command(await RulesWorkflow.open(repo, embedder=embedder), **options)

        asyncio.run(opened())

    return run


def with_text(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that make up a rule."""
    for option in (
        click.option(
            "--file", type=click.File("rb"), help="Markdown, with or without front matter; - reads the input."
        ),
        click.option("--content", help="The text itself."),
        click.option("--role"),
        click.option("--tag", "tags", multiple=True),
        click.option("--slug", "slugs", multiple=True),
        click.option("--title"),
    ):
        command = option(command)
    return command


def _read(file: BinaryIO) -> bytes:
    """No more than it takes to refuse one that is too large."""
    from crewrt.rules.markdown import LARGEST_FILE

    return file.read(LARGEST_FILE + 1)


def _parts(file: BinaryIO | None, content: str | None, **given: Any) -> tuple[dict[str, Any], str | None, str | None]:
    """The metadata and the content; and, if the file has front matter, all its text with the options applied."""
    from crewrt.rules.markdown import as_text, read_parts, write_rule

    options = {key: value for key, value in given.items() if value not in (None, ())}
    if not file:
        return options, content, None
    if content is not None:
        raise click.UsageError("Give --file or --content, and not both.")
    name, data = getattr(file, "name", "the input"), _read(file)
    metadata, content = read_parts(name, data)
    has_front_matter = content != as_text(name, data)
    return metadata | options, content, write_rule(name, data, options, None).decode() if has_front_matter else None


@rules.command()
@click.argument("folder", default=".", envvar="CREWRT_RULES")
def init(folder: str) -> None:
    """Make FOLDER a repository of rules, unless it is one."""
    import asyncio

    from crewrt.rules import RulesWorkflow

    console.write(f"Rules are kept in {asyncio.run(RulesWorkflow.open(folder, create=True)).path}.\n")


@rules.command()
@click.argument("path")
@with_text
@_message
@on_repository
async def create(workflow: "RulesWorkflow", path: str, message: str | None, **given: Any) -> None:
    """Draft a new rule."""
    metadata, content, whole = _parts(**given)
    async with workflow.change(message or f"Create {path}") as change:
        change.create(path, metadata, content or "")
        if whole:
            change.write(path, whole)
    _print_place(await workflow.get_rule(path))


@rules.command()
@click.argument("path")
@with_text
@_message
@on_repository
async def update(workflow: "RulesWorkflow", path: str, message: str | None, **given: Any) -> None:
    """Draft a change to a rule. What is not given stays, but a --file with front matter replaces the whole rule."""
    metadata, content, whole = _parts(**given)
    if not metadata and content is None:
        raise click.UsageError("Give something to change, such as --title or --file.")
    async with workflow.change(message or f"Update {path}") as change:
        change.update(path, metadata, content)
        if whole:
            change.write(path, whole)
    _print_place(await workflow.get_rule(path))


@rules.command()
@click.argument("path")
@click.argument("new_path")
@_message
@on_repository
async def rename(workflow: "RulesWorkflow", path: str, new_path: str, message: str | None) -> None:
    """Draft a rule's move to another path."""
    _print_place(await workflow.rename_rule(path, new_path, message=message))


@rules.command()
@click.argument("paths", nargs=-1, required=True)
@_message
@on_repository
async def delete(workflow: "RulesWorkflow", paths: Sequence[str], message: str | None) -> None:
    """Draft the deletion of rules, as one change."""
    async with workflow.change(message) as change:
        for path in paths:
            change.delete(path)
    console.write(f"Drafted the deletion of {', '.join(paths)}.\n")


@rules.command("import")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@_message
@on_repository
async def import_folder(workflow: "RulesWorkflow", folder: Path, message: str | None) -> None:
    """Draft all Markdown files in FOLDER as one change, each at its path within FOLDER."""
    from crewrt.threads import in_thread

    if not (texts := await in_thread(_markdown_in, folder)):
        raise click.UsageError(f"{folder} has no Markdown files.")
    async with workflow.change(message) as change:
        for path, text in texts.items():
            change.write(path, text)
    console.write(f"Imported {len(texts)} files.\n")


def _markdown_in(folder: Path) -> dict[str, str]:
    from crewrt.rules.markdown import as_text
    from crewrt.rules.paths import is_markdown

    texts = {}
    for path in sorted(folder.rglob("*")):
        if is_markdown(path.name) and path.is_file():
            with path.open("rb") as file:
                texts[path.relative_to(folder).as_posix()] = as_text(str(path), _read(file))
    return texts


@rules.command()
@click.argument("draft")
@on_repository
async def discard(workflow: "RulesWorkflow", draft: str) -> None:
    """Drop a DRAFT, named by its branch, or by its path if it changes no other."""
    console.write(f"Discarded the draft of {', '.join(await workflow.discard(draft))}.\n")


@rules.command("list")
@click.option("--status", "statuses", type=click.Choice(_STATUSES), multiple=True, default=_STATUSES)
@common.as_json
@on_repository
async def list_rules(workflow: "RulesWorkflow", statuses: Any, as_json: bool) -> None:
    """List rules. One that has a draft is listed in each of its statuses."""
    found = [rule for status in statuses for rule in await workflow.get_rules_by_status(status, include_deleted=True)]
    _print_rules(found, as_json)


@rules.command()
@click.argument("query")
@click.option("--branch", help="Search this branch and not the published one.")
@click.option("--tag", "tags", multiple=True, help="Only rules with this tag.")
@click.option("--limit", type=click.IntRange(min=1), default=10, show_default=True)
@click.option("--embedder", help="Also search by meaning, as with 'local' or 'openai/text-embedding-3-small'.")
@common.as_json
@on_repository
async def search(workflow: "RulesWorkflow", query: str, as_json: bool, **options: Any) -> None:
    """Search the published rules."""
    _print_rules(await workflow.search_rules(query, **options), as_json)


@rules.command()
@click.argument("path")
@click.option("--status", type=click.Choice(_STATUSES), help="This version, and not the newest.")
@common.as_json
@on_repository
async def show(workflow: "RulesWorkflow", path: str, status: Any, as_json: bool) -> None:
    """Print a rule."""
    rule = await workflow.get_rule(path, status)
    if as_json:
        print_json(rule)
        return
    facts = {"status": f"{rule.status} on {rule.branch}", "slugs": ", ".join(rule.slugs), "tags": ", ".join(rule.tags)}
    shown = [*facts.items(), ("role", rule.role), *rule.extra.items()]
    lines = [
        f"{key}: {str(value).lower() if isinstance(value, bool) else value}\n"
        for key, value in shown
        if value not in (None, "", [], {})
    ]
    print_answer(f"{rule.title}\n{''.join(lines)}\n{rule.content.strip()}\n")


@rules.command()
@click.argument("path")
@common.as_json
@on_repository
async def history(workflow: "RulesWorkflow", path: str, as_json: bool) -> None:
    """List the commits that changed a rule, the newest first."""
    found = await workflow.history(path)
    rows = [(each.commit[:10], f"{each.date.astimezone():%Y-%m-%d %H:%M}", each.author, each.message) for each in found]
    print_listing(found, as_json, ("COMMIT", "DATE", "AUTHOR", "MESSAGE"), rows)


@rules.command()
@click.argument("target")
@on_repository
async def diff(workflow: "RulesWorkflow", target: str) -> None:
    """Print the changes of a request, of a draft's branch or at a path."""
    print_answer(await workflow.diff(target))


@rules.command()
@click.argument("paths", nargs=-1, required=True)
@click.option("--description", "-m", required=True, help="Why these changes are wanted.")
@click.option("--reviewer", "reviewers", multiple=True, help="Someone who must approve.")
@common.as_json
@on_repository
async def request(workflow: "RulesWorkflow", as_json: bool, **given: Any) -> None:
    """Ask to publish the drafts that have PATHS."""
    made = await workflow.create_pull_request(**given)
    if as_json:
        print_json(made)
    else:
        console.write(f"Opened request {made.id} for {', '.join(made.paths)}. {_outlook(made)}\n")


@rules.command()
@click.option("--state", type=click.Choice(["open", "merged", "rejected", "all"]), default="open", show_default=True)
@common.as_json
@on_repository
async def requests(workflow: "RulesWorkflow", state: Any, as_json: bool) -> None:
    """List requests."""
    found = await workflow.get_pull_requests(None if state == "all" else state)
    rows = [
        (each.id, each.state, each.version, ", ".join(each.waiting_for), console.shorten(each.description, 60))
        for each in found
    ]
    print_listing(found, as_json, ("REQUEST", "STATE", "VERSION", "NOT APPROVED BY", "DESCRIPTION"), rows)


@rules.command()
@click.argument("request")
@_reviewer
@click.option("--version", help="The version that you have read. An edited request needs it.")
@on_repository
async def approve(workflow: "RulesWorkflow", **given: Any) -> None:
    """Approve a request."""
    approved = await workflow.approve(**given)
    console.write(f"Approved {approved.id}. {_outlook(approved)}\n")


@rules.command()
@click.argument("request")
@_reviewer
@click.option("--reason", default="")
@on_repository
async def reject(workflow: "RulesWorkflow", **given: Any) -> None:
    """Close a request, and make its changes a draft again."""
    console.write(f"Rejected {(await workflow.reject(**given)).id}. Its changes are a draft again.\n")


@rules.command()
@click.argument("request")
@on_repository
async def merge(workflow: "RulesWorkflow", request: str) -> None:
    """Publish an approved request."""
    console.write(f"Published {', '.join((await workflow.merge(request)).paths)}.\n")


@rules.command()
@click.argument("request")
@click.option("--use", type=(str, click.File("rb")), multiple=True, metavar="PATH FILE", help="FILE is to be PATH.")
@click.option("--delete", "deleted", multiple=True, metavar="PATH", help="There is to be no rule at PATH.")
@on_repository
async def resolve(workflow: "RulesWorkflow", request: str, use: Any, deleted: Sequence[str]) -> None:
    """Settle the conflicts of a request, or of a draft's branch, with what was published since."""
    from crewrt.rules.markdown import as_text
    from crewrt.threads import in_thread

    texts = {path: as_text(path, await in_thread(_read, file)) for path, file in use}
    await workflow.resolve(request, {**texts, **dict.fromkeys(deleted)})
    console.write(f"{request} is up to date. Approvals of its earlier versions are void.\n")


def _outlook(request: "PullRequest") -> str:
    return f"It waits for {', '.join(request.waiting_for)}." if request.waiting_for else "It can be merged."


def _print_place(rule: "Rule") -> None:
    console.write(f"{rule.path} is {rule.status} on {rule.branch}.\n")


def _print_rules(found: Sequence["Rule"], as_json: bool) -> None:
    rows = [
        (r.path, r.status + " (deleted)" * r.deleted, console.shorten(r.title, 60), ", ".join(r.tags)) for r in found
    ]
    print_listing(found, as_json, ("PATH", "STATUS", "TITLE", "TAGS"), rows)
