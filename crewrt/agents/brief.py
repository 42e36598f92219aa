"""What an agent is asked to do, and how that becomes the opening of its conversation."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from inspect import signature
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from crewrt.agents import prompts
from crewrt.agents.output import AgentOutput, Output
from crewrt.agents.placeholders import fill
from crewrt.llm.messages import Message, text_of
from crewrt.llm.schemas import schema_of
from crewrt.runtime.recorded import recorded
from crewrt.threads import call_user

if TYPE_CHECKING:
    from crewrt.agents.loop import AgentRun
    from crewrt.files import FileRef

Review = Callable[["AgentRun", AgentOutput], Awaitable[str | None]]
"""Looks at an answer. It returns None to accept it, or what to tell the model, which then goes on."""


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
    options: Mapping[str, Any] = field(default_factory=dict)
    """What an agent's own kickoff was given. Unlike `context`, these do not reach the agents inside it."""


async def system_prompt(work: "AgentRun") -> str:
    """For the agent that is speaking. It is worked out again when that agent, its state or the context changes."""
    agent, brief = work.agent, work.brief
    if isinstance(agent.instructions, str):
        own = fill(agent.instructions, brief.inputs)
    else:
        context = work.cast.options.get("context", {})
        own = str(await call_user(agent.instructions, *[context][: len(signature(agent.instructions).parameters)]))
    instructions = [*filter(None, [own.strip()]), *(work.stage.instructions() if work.stage else ())]
    output = schema_of(brief.output_model) if brief.output_model else None
    system = prompts.system_prompt(agent, brief.inputs, instructions, output)
    return _render(work, agent.system_template, "System", system) if agent.system_template else system


async def request(work: "AgentRun", system: str) -> list[Message]:
    """The messages, with all that the agent's settings add to them."""
    agent, brief = work.agent, work.brief
    notes: list[str] = []
    parts: list[dict[str, Any]] = []
    if agent.inject_date:
        notes.append(f"Current date: {await recorded(work, 'date', lambda: _today(agent.date_format))}")
    if brief.files or brief.read_files or agent.input_files:
        note, parts = await _attach_files(work)
        notes.append(note)
    if work.retrieval:
        notes += await work.retrieval.notes()
    if config := agent.planning_in_use:
        from crewrt.agents.planning import make_plan

        notes.append("Follow your plan:\n" + await make_plan(work, config, "\n\n".join([work.prompt, *notes]), system))
    if not (notes or agent.prompt_template or agent.response_template):
        return brief.messages

    def rewrite(text: str) -> str:
        text = "\n\n".join(filter(None, [text, *notes]))
        if agent.prompt_template:
            text = _render(work, agent.prompt_template, "Prompt", text)
        if agent.response_template:
            text += "\n" + _slot("Response").split(agent.response_template)[0]
        return text

    return _with_request(brief.messages, rewrite, parts)


async def _today(date_format: str) -> str:
    return datetime.now().astimezone().strftime(date_format)


async def _attach_files(work: "AgentRun") -> tuple[str, list[dict[str, Any]]]:
    from crewrt.agents.attachments import describe_files, file_parts, read_file_tool, read_once

    unread = {**work.agent.input_files, **work.brief.files}
    files = {**work.brief.read_files, **(await read_once(work, unread) if unread else {})}
    work.files = files
    work.given_tools = [*work.given_tools, read_file_tool(files)]
    work.tools.setdefault("read_file", work.given_tools[-1])
    return describe_files(files), file_parts(files, work.llm)


def _with_request(messages: list[Message], rewrite: Callable[[str], str], parts: list[Any]) -> list[Message]:
    """Rewrite the text of the last user message, and add parts to it."""
    index = next((index for index in reversed(range(len(messages))) if messages[index]["role"] == "user"), None)
    if index is None:
        return _with_request([*messages, {"role": "user", "content": ""}], rewrite, parts)
    return [*messages[:index], _rewritten(messages[index], rewrite, parts), *messages[index + 1 :]]


def _rewritten(message: Message, rewrite: Callable[[str], str], parts: Sequence[Any] = ()) -> Message:
    content = message["content"]
    others = [*(part for part in content if "text" not in part), *parts] if isinstance(content, list) else parts
    text = rewrite(text_of(content))
    return {**message, "content": [{"type": "text", "text": text}, *others] if others else text}


def folded(system: str, messages: list[Message]) -> list[Message]:
    """For models that take no system role."""
    preamble = [system, *(text_of(message["content"]) for message in messages if message["role"] == "system")]
    first, *rest = [message for message in messages if message["role"] != "system"]
    if first["role"] != "user":
        first, rest = {"role": "user", "content": ""}, [first, *rest]
    return [_rewritten(first, lambda text: "\n\n".join(filter(None, [*preamble, text]))), *rest]


def _render(work: "AgentRun", template: str, slot: str, text: str) -> str:
    inputs = work.brief.inputs
    values = {
        **(inputs or {}),
        **{name: fill(getattr(work.agent, name), inputs) for name in ("role", "goal", "backstory")},
    }
    pieces = [fill(piece, values) for piece in _slot(slot).split(template)]
    # A prompt template with no slot must not lose the task.
    return f"{pieces[0]}\n{text}" if len(pieces) == 1 and slot == "Prompt" else text.join(pieces)


def _slot(name: str) -> re.Pattern[str]:
    return re.compile(r"\{\{\s*\." + name + r"\s*\}\}")
