"""Our own words to the model. They are part of each step's fingerprint: changing them stops saved runs resuming."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from crewrt.agents.placeholders import fill
from crewrt.errors import ConfigurationError
from crewrt.llm.messages import Schema

if TYPE_CHECKING:
    from crewrt.agents.agent import Agent

ANSWER_NOW = "No more tools can be used. Give your best final answer now, from what you have."
ANSWER_IN_FULL = "The token limit cut that answer off. Give it again, from its start to its end."
FIX_STRUCTURE = "That answer does not match the JSON Schema: {problem}. Reply with the corrected JSON and nothing else."
USE_FEEDBACK = "A person reviewed your answer and said:\n{feedback}\n\nGive the full, revised answer."
USE_MARKDOWN = "Format the answer in Markdown, with headings, lists and code blocks where they help."
CONTEXT_DIVIDER = "\n\n----------\n\n"

LONGEST_PROMPT_FILE = 5_000_000


def persona(agent: "Agent", inputs: Mapping[str, Any] | None) -> list[str]:
    parts = []
    if agent.role:
        parts.append(f"You are {fill(agent.role, inputs).strip()}.")
    if agent.backstory:
        parts.append(fill(agent.backstory, inputs).strip())
    if agent.goal:
        parts.append(f"Your goal: {fill(agent.goal, inputs).strip()}")
    return parts


def load_prompt_from(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> str:
    """The text of a UTF-8 file. Several files are joined, each under its name."""
    if not isinstance(paths, str | os.PathLike):
        return "\n\n".join(f"{Path(path).name}\n----\n{load_prompt_from(path)}" for path in paths)
    try:
        with open(paths, encoding="utf-8-sig") as file:
            text = file.read(LONGEST_PROMPT_FILE + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigurationError(f"The prompt file {paths} can't be read ({error}). It must exist, as UTF-8.") from None
    if len(text) > LONGEST_PROMPT_FILE:
        raise ConfigurationError(
            f"The prompt file {paths} is over the limit of {LONGEST_PROMPT_FILE:,} characters. Give it as knowledge."
        )
    return text.strip()


def task_prompt(description: str, expected_output: str, notes: Sequence[str], context: str) -> str:
    prompt = description.strip()
    if expected_output:
        prompt += f"\n\nExpected output: {expected_output.strip()}"
    for note in notes:
        prompt += f"\n\n{note}"
    if context:
        prompt += f"\n\nUse these results of earlier tasks:\n{context}"
    return prompt


def delegated_prompt(request: str, context: str) -> str:
    return f"{request}\n\nContext from the coworker who asks:\n{context}" if context else request


def ask_for_json(output: Schema) -> str:
    return f"Your final answer must be only JSON that matches this JSON Schema:\n{to_json(output.parameters).decode()}"
