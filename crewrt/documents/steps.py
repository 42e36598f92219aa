"""One request about a document, as a step: the digest of a chunk, or a merge of digests."""

from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel
from pydantic_core import to_json

from crewrt import console
from crewrt.agents import prompts
from crewrt.agents.structured import parse_answer
from crewrt.documents import templates
from crewrt.documents.output import ChunkCompletedEvent, ChunkStartedEvent
from crewrt.documents.shapes import Shaped
from crewrt.errors import ContextWindowError, LLMRefusalError, OutputValidationError
from crewrt.llm.call import ModelCall
from crewrt.llm.messages import Conversation, Message, Reply
from crewrt.llm.schemas import schema_of
from crewrt.runtime.step import Step

if TYPE_CHECKING:
    from crewrt.documents.work import Work


class Ask(Step[Any]):
    advice: ClassVar[str]
    """What to do when the request is too long."""
    _calls = 0

    def __init__(self, work: "Work[Any]", label: str, request: list[str], *, is_answer: bool) -> None:
        """Only an answer is streamed and takes the structure. The others are notes on the way to it."""
        self.work, self.label, self.request, self.is_answer = work, label, request, is_answer

    async def execute(self) -> Any:
        model = self.work.job.model if self.is_answer else None
        return await (self._structured(model) if model else self._text())

    async def _text(self) -> str:
        """An empty reply may mean that nothing was found, or be a fault. The model is asked which."""
        call, reply = await self._ask(self._messages(), None)
        if reply.text.strip():
            return reply.text
        while True:
            if reply.text:
                self._withdraw(call)
            call, reply = await self._ask(self._messages(templates.NOT_EMPTY), None)
            said = reply.text.strip(" \n.*`\"'").upper()
            if said not in ("", templates.NOTHING):
                return reply.text
            if said or isinstance(self, Digest):  # its prompt may ask for silence, but a merge would lose all
                if reply.text:
                    self._withdraw(call)
                return ""
            if not call.replayed:  # else it ended an earlier attempt
                raise OutputValidationError(
                    f"{call.label} gave an empty answer for {self._where} twice. Try again or use another model; a "
                    "checkpointed run then resumes with its finished chunks.",
                    raw=reply.text,
                )

    async def _structured(self, model: type[BaseModel]) -> Any:
        messages = self._messages(templates.STRUCTURE.format(schema=to_json(schema_of(model).parameters).decode()))
        tries = 0
        while tries <= self.work.mapper.max_output_retries:
            call, reply = await self._ask(messages, model)
            tries += not call.replayed  # else it was a try of an earlier attempt
            try:
                value = parse_answer(reply.text, model)
                return value.root if isinstance(value, Shaped) else value
            except OutputValidationError as error:
                problem = str(error)
            self._withdraw(call)
            messages += [reply.message(), {"role": "user", "content": prompts.FIX_STRUCTURE.format(problem=problem)}]
        raise OutputValidationError(
            f"The model gave no valid structure for {self._where} in {tries} tries: {problem}. Simplify it, or raise "
            f"max_output_retries. The last answer was: {reply.text[:300]!r}",
            raw=reply.text,
        )

    def _messages(self, *notes: str) -> list[Message]:
        return [
            {"role": "system", "content": templates.SYSTEM},
            {"role": "user", "content": "\n\n".join([*self.request, *notes])},
        ]

    def _withdraw(self, call: ModelCall) -> None:
        if self.readers and not (call.withheld or call.replayed):
            call.withdraw()

    async def _ask(self, messages: list[Message], model: type[BaseModel] | None) -> tuple[ModelCall, Reply]:
        """Only a whole reply is returned."""
        # The default policy never shortens a request, which would drop some of the document.
        call = ModelCall(self.work.mapper.model, Conversation(messages))
        call.output, call.aside, call.iteration = schema_of(model) if model else None, not self.is_answer, self._calls
        self._calls += 1
        try:
            reply = await call.perform(self, f"llm:{call.iteration}")
        except ContextWindowError as error:
            raise ContextWindowError(f"{self._where} is too long for {call.label}. {self.advice} {error}") from None
        if not reply.refusal and reply.finish_reason != "length":
            return call, reply
        if call.replayed:  # it ended an earlier attempt, and the model or its settings may have changed since
            return await self._ask(messages, model)
        if reply.refusal:
            raise LLMRefusalError(f"{call.label} gave no whole answer for {self._where}: {reply.refusal}")
        raise OutputValidationError(
            f"The token limit of {call.label} cut off its answer for {self._where}. Raise the LLM's max_tokens or use "
            f"another model; a checkpointed run then resumes with its finished chunks. Or start anew: {self.advice}",
            raw=reply.text,
        )

    def emit_completed(self, result: Any) -> None:
        self._show(result)
        super().emit_completed(result)

    def _show(self, result: Any) -> None:
        if self.verbose:
            console.write(f"  [{self._where}] {console.shorten(result)}\n")

    @property
    def _where(self) -> str:
        return f"{self.work.label}, {self.label}"


class Merge(Ask):
    kind = "merge"
    advice = "Lower merge_characters, or ask for shorter digests."


class Digest(Ask):
    kind = "chunk"
    completed_type = "chunk_completed"
    advice = "Lower the loader's size."
    index: int

    def emit_started(self) -> None:
        self.emit(ChunkStartedEvent, document=self.work.label, index=self.index, location=self.label)

    def emit_completed(self, result: Any) -> None:
        self._show(result)
        self.emit(ChunkCompletedEvent, document=self.work.label, index=self.index, location=self.label, output=result)
