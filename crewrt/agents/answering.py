"""From an agent's last reply to its output: is there an answer, and has it the structure that was asked for?"""

from typing import TYPE_CHECKING, Any, NoReturn

from pydantic import BaseModel

from crewrt.agents import prompts
from crewrt.agents.output import AgentOutput, StopReason
from crewrt.agents.structured import parse_answer
from crewrt.errors import LLMRefusalError, NoAnswerError, OutputValidationError
from crewrt.llm.call import ModelCall
from crewrt.llm.messages import Reply
from crewrt.llm.model import LLM
from crewrt.runtime.step import Step
from crewrt.usage import total_usage

if TYPE_CHECKING:
    from crewrt.agents.loop import AgentRun


def answer_in(work: "AgentRun", reply: Reply, reason: StopReason) -> tuple[str, StopReason]:
    if reply.refusal:  # any text beside it broke off where the filter stepped in
        raise LLMRefusalError(f"{_answerer(work).model} gave agent {work.role!r} no answer: {reply.refusal}")
    if not reply.text.strip():
        if reply.finish_reason == "length":
            give_up(work, "used up its output tokens before it wrote an answer. Raise the LLM's max_tokens.")
        if reason == "max_iter":
            give_up(work, f"had no answer after {work.turns} turns. Raise max_iter={work.entry.max_iter} or max_turns.")
    return reply.text, "length" if reply.finish_reason == "length" else reason


def _answerer(work: "AgentRun") -> LLM:
    """It may be a fallback."""
    return work._speaker.answerer() if isinstance(work._speaker, ModelCall) else work.llm


def give_up(work: "AgentRun", why: str) -> NoReturn:
    raise NoAnswerError(f"Agent {work.role!r} {why}", messages=list(work.history))


async def shaped(work: "AgentRun", text: str, reason: StopReason) -> AgentOutput:
    """Validate the answer if a structure was asked for, and ask again a bounded number of times."""
    # In a chat, which has a key of its own inside a task, silence can be an answer, and a cut is seen by its reader.
    if work.cast.task and work.path.endswith("/agent"):
        text, reason = await _whole(work, text, reason)
    model = work.brief.output_model
    retries = 0
    while True:
        try:
            return output_of(work, text, await structure_of(work, text), reason)
        except OutputValidationError as error:
            problem = f"{error}{' (the token limit cut it off)' if reason == 'length' else ''}"
        if retries == work.agent.max_output_retries:
            wanted = model.__name__ if model else "output"
            raise OutputValidationError(
                f"Agent {work.role!r} gave no valid {wanted} in {retries + 1} tries: "
                f"{problem}. Simplify it, or raise max_output_retries. The last answer was: {text[:300]!r}",
                raw=text,
            )
        retries += 1
        work.send_back(prompts.FIX_STRUCTURE.format(problem=problem))
        reply = await work.call_model(with_tools=False)
        text, reason = answer_in(work, reply, "answer" if reason == "length" else reason)


async def _whole(work: "AgentRun", text: str, reason: StopReason) -> tuple[str, StopReason]:
    was_empty = False
    while True:
        if reason == "answer" and not text.strip():
            if was_empty:
                give_up(work, "gave an empty answer twice. Make the task clearer, or use another model.")
            was_empty = True
            work.send_back(prompts.ANSWER_NOW)
        elif reason == "length" and not work.brief.output_model and not await _Cut(work, text).is_kept():
            work.send_back(prompts.ANSWER_IN_FULL)
        else:
            return text, reason
        text, reason = answer_in(work, await work.call_model(with_tools=False), "answer")


class _Cut(Step[bool]):
    """Only a cut that was asked for is kept. Any other fails the run, and its resume asks the model again."""

    kind = "step"
    label = "cut"
    replayable = True

    def __init__(self, work: "AgentRun", text: str) -> None:
        self._work, self._text = work, text

    async def is_kept(self) -> bool:
        return await self.perform(self._work, f"cut:{self._work.turns - 1}")

    async def execute(self) -> bool:
        work = self._work
        if self.path in self.run.journal.latest:
            return False
        if (llm := _answerer(work)).limits_tokens:
            return True
        self.record("pause")
        raise OutputValidationError(
            f"The token limit of {llm.model} cut off the answer of agent {work.role!r}. Split the task, or set "
            "the LLM's max_tokens: an answer that your own limit cuts is kept. A checkpointed run can then be resumed.",
            raw=self._text,
        )


async def structure_of(work: "AgentRun", text: str) -> Any:
    model, convert = work.brief.output_model, work.brief.convert
    return await convert(work, text) if convert else parse_answer(text, model) if model else None


def output_of(work: "AgentRun", text: str, structure: Any, reason: StopReason) -> AgentOutput:
    is_model = isinstance(structure, BaseModel)
    return AgentOutput(
        raw=structure.model_dump_json(by_alias=True) if is_model else text,
        pydantic=structure if is_model else None,
        json_dict=None if is_model else structure,
        token_usage=total_usage(work.charges),
        charges=work.charges,
        run_id=work.run.run_id,
        agent_name=work.agent.name or work.role,
        agent_role=work.role,
        messages=list(work.history),
        tool_results=work.tool_results,
        stop_reason=reason,
        tool_calls=list(work.unrun_calls),
        context=work.cast.options.get("context"),
        state=work.stage.state.name if work.stage and work.stage.state else None,
        collected=work.stage.collected if work.stage else {},
    )
