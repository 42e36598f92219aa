"""What an agent is asked to do, and how that becomes the opening of its conversation."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from crewrt.agents import prompts
from crewrt.agents.equipment import offer_files
from crewrt.agents.output import AgentOutput, Output
from crewrt.agents.placeholders import fill
from crewrt.agents.signatures import call_with_leading
from crewrt.llm.messages import Message, text_of
from crewrt.llm.schemas import schema_of
from crewrt.runtime.recorded import recorded

if TYPE_CHECKING:
    from crewrt.agents.loop import AgentRun
    from crewrt.files import FileRef

Review = Callable[["AgentRun", AgentOutput], Awaitable[str | None]]
"""Looks at an answer. It returns None to accept it, or what to tell the model, which then goes on."""

_PARTS = "\0parts\0"


@dataclass(slots=True)
class Brief:
    messages: list[Message]
    inputs: Mapping[str, Any] | None = None
    tools: Sequence[Any] = ()
    """They replace the agent's."""
    extra_tools: Sequence[Any] = ()
    output_model: type[BaseModel] | None = None
    convert: "Callable[[AgentRun, str], Awaitable[Any]] | None" = None
    """Turns an answer into its structure, in place of the usual parsing."""
    guardrails: Sequence[tuple[Any, int]] = ()
    """Each with its retries. They come after the agent's own."""
    view: Callable[[AgentOutput], Output] | None = None
    """Makes the output that guardrails are shown."""
    reviews: Sequence[Review] = ()
    files: "Mapping[str, FileRef]" = field(default_factory=dict)
    """Still to be read."""
    read_files: "Mapping[str, FileRef]" = field(default_factory=dict)
    max_rounds: int | None = None
    query: str = ""
    """What memory and knowledge are searched for, if not the last user message."""
    expected_output: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    """What an agent's own kickoff was given. Unlike `context`, these do not reach the agents inside it."""


async def system_prompt(work: "AgentRun") -> str:
    """For the agent that is speaking. It is worked out again when that agent, its state or the context changes."""
    agent, brief = work.agent, work.brief
    if isinstance(agent.instructions, str):
        own = fill(agent.instructions, brief.inputs)
    else:
        own = str(await call_with_leading(agent.instructions, work.cast.options.get("context", {})))
    instructions = [*filter(None, [own.strip()]), *(work.stage.instructions() if work.stage else ())]
    if brief.output_model:
        instructions.append(schema_of(brief.output_model).derive(prompts.ask_for_json))
    template = agent.system_template
    # A template with no slot stands in for the persona, and for nothing else.
    persona = [] if template and not _slot("System").search(template) else prompts.persona(agent, brief.inputs)
    system = "\n".join([*persona, *instructions])
    return _render(work, template, "System", system) if template else system


async def request(work: "AgentRun", system: str) -> list[Message]:
    """The messages, with all that the first speaker's settings add to them."""
    notes, parts = await _notes(work, system, {**work.agent.input_files, **work.brief.files}, work.brief.read_files)
    return with_notes(work.brief.messages, notes, parts) if notes else work.brief.messages


async def for_new_speaker(work: "AgentRun", system: str) -> list[Message]:
    """What the settings of an agent that has taken over add to the conversation."""
    notes, parts = await _notes(work, system, work.agent.input_files, {})
    return with_notes([], notes, parts) if notes else []


async def _notes(
    work: "AgentRun", system: str, unread: "Mapping[str, FileRef]", read: "Mapping[str, FileRef]"
) -> tuple[list[str], list[Any]]:
    agent, notes, parts = work.agent, [], []
    if agent.inject_date:
        notes.append(f"Current date: {await recorded(work, f'date:{work.turns}', lambda: _today(agent.date_format))}")
    if unread or read:
        from crewrt.agents.attachments import describe_files, file_parts, read_once

        files = {**read, **(await read_once(work, f"files:{work.turns}", unread) if unread else {})}
        notes.append(describe_files(files, offer_files(work, files)))
        parts = file_parts(files, work.llm)
    if work.retrieval:
        notes += await work.retrieval.notes()
    if config := agent.planning_in_use:
        from crewrt.agents.planning import make_plan

        notes.append("Follow your plan:\n" + await make_plan(work, config, "\n\n".join([work.prompt, *notes]), system))
    return notes, parts


def with_notes(messages: list[Message], notes: Sequence[str], parts: list[Any]) -> list[Message]:
    return _with_request(messages, lambda text: "\n\n".join(filter(None, [text, *notes])), parts)


def as_sent(work: "AgentRun", system: str) -> list[Message]:
    """The history under the system prompt, in the speaker's templates."""
    agent, messages = work.agent, work.history

    def wrap(text: str) -> str:
        if agent.prompt_template:
            text = _render(work, agent.prompt_template, "Prompt", text)
        return f"{text}\n{_slot('Response').split(agent.response_template)[0]}" if agent.response_template else text

    if agent.prompt_template or agent.response_template:
        messages = _with_request(messages, wrap, [])
    return [*work.opening, *messages] if agent.use_system_prompt else _folded(system, messages)


async def _today(date_format: str) -> str:
    return datetime.now().astimezone().strftime(date_format)


def _with_request(messages: list[Message], rewrite: Callable[[str], str], parts: list[Any]) -> list[Message]:
    """Rewrite the text of the last user message, and add parts to it."""
    index = next((index for index in reversed(range(len(messages))) if messages[index]["role"] == "user"), None)
    if index is None:
        return _with_request([*messages, {"role": "user", "content": ""}], rewrite, parts)
    return [*messages[:index], _rewritten(messages[index], rewrite, parts), *messages[index + 1 :]]


def _rewritten(message: Message, rewrite: Callable[[str], str], parts: Sequence[Any] = ()) -> Message:
    content = message["content"]
    if isinstance(content, str):
        text = rewrite(content)
        return {**message, "content": [{"type": "text", "text": text}, *parts] if parts else text}
    if ["text" in part for part in content] == [True, *[False] * (len(content) - 1)]:
        return {**message, "content": [{**content[0], "text": rewrite(content[0]["text"])}, *content[1:], *parts]}
    # Text may say which image comes next, so the parts keep their order, and what is new goes around them.
    before, _, after = rewrite(_PARTS).partition(_PARTS)
    head, tail = ([{"type": "text", "text": text}] * bool(text.strip()) for text in (before, after.replace(_PARTS, "")))
    return {**message, "content": [*head, *content, *tail, *parts]}


def _folded(system: str, messages: list[Message]) -> list[Message]:
    """For models that take no system role."""
    preamble = [system, *(text_of(message["content"]) for message in messages if message["role"] == "system")]
    first, *rest = [message for message in messages if message["role"] != "system"]
    if first["role"] != "user":
        first, rest = {"role": "user", "content": ""}, [first, *rest]
    return [_rewritten(first, lambda text: "\n\n".join(filter(None, [*preamble, text]))), *rest]


def _render(work: "AgentRun", template: str, slot: str, text: str) -> str:
    values = {**(work.brief.inputs or {}), **work.agent.persona(work.brief.inputs)}
    pieces = [fill(piece, values) for piece in _slot(slot).split(template)]
    # A template with no slot must not lose the text.
    return f"{pieces[0]}\n{text}" if len(pieces) == 1 and text else text.join(pieces)


def _slot(name: str) -> re.Pattern[str]:
    return re.compile(r"\{\{\s*\." + name + r"\s*\}\}")
