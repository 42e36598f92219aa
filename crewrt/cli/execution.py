"""One `crewrt run`: start or resume the target, and say how it ended and what to do next."""

import json
import sys
import traceback
from dataclasses import dataclass
from typing import Any, TextIO

import click
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from crewrt import console, state
from crewrt.cli.contents import agents_in, placeholders_in
from crewrt.cli.printing import command_line, describe_request, print_answer
from crewrt.cli.process import FAILED, INTERRUPTED, PAUSED, run_until_stopped
from crewrt.cli.targets import load_target
from crewrt.cli.view import View
from crewrt.definition import did_you_mean
from crewrt.errors import CheckpointError, ConfigurationError, CrewrtError, HumanFeedbackPending, MissingInputError
from crewrt.runnable import Runnable
from crewrt.runtime.stream import RunStream

_ANSWERS = {
    "approval": ("--approve", "--deny 'REASON'"),
    "feedback": ("--approve", "--text 'FEEDBACK'"),
    "question": ("--text 'ANSWER'",),
    "unknown_outcome": ("--rerun", "--result 'RESULT'"),
}


@dataclass(kw_only=True)
class Execution:
    target: str
    inputs: dict[str, str]
    message: str | None
    model: str | None
    as_json: bool
    resume: str | None
    store: str | None
    no_checkpoint: bool
    quiet: bool
    out: TextIO

    run_id: str | None = None
    """Set once there is a run to come back to."""
    checkpoint: Any = None

    def perform(self) -> int:
        """Return the exit status."""
        try:
            output = run_until_stopped(self._follow(self._prepared()))
        except HumanFeedbackPending as pending:
            return self._paused(pending)
        except KeyboardInterrupt:
            self._report("cancelled", f"Stopped.{self._how_to_resume()}")
            return INTERRUPTED
        except click.ClickException:
            raise
        except Exception as error:
            return self._failed(error)
        if isinstance(output, HumanFeedbackPending):  # a flow returns its pause
            return self._paused(output)
        if self.as_json:
            self._report("completed", "", output=output)
        elif output is not None:
            text = _as_text(output)
            print_answer(text if text.endswith("\n") else text + "\n", self.out)
        return 0

    def _prepared(self) -> Any:
        target: Any = load_target(self.target, model=self.model)
        takes_messages = "messages" in target.accepted_options
        if self.message is not None and not takes_messages:
            raise click.UsageError(f"--message is for agents. Give a {target.run_kind} its inputs with --input.")
        if self.message is None and target.first_option == "messages" and not self.resume:
            raise click.UsageError("The target is an agent, so it needs something to answer: --message 'Hello'.")
        wanted = placeholders_in(target)
        for name in self.inputs.keys() - wanted:  # a default would take its place unnoticed
            if hint := did_you_mean(name, wanted - self.inputs.keys()):
                console.write(f"Warning: no prompt has the input {name!r}.{hint}\n", sys.stderr)
        if not (target.checkpoint or self.no_checkpoint):
            target.checkpoint = state.CheckpointConfig(self.store)
        self.checkpoint = target.checkpoint
        for speaker in (target, *agents_in(target)):
            if getattr(speaker, "verbose", False):
                speaker.verbose = False  # the view says the same
        return target

    async def _follow(self, target: Any) -> Any:
        with self._view() as view:
            if getattr(target, "human_input_provider", ...) is None:
                target.human_input_provider = view.ask
            async with self._stream(target) as run:
                async for event in run.events():
                    self.run_id = run.run_id
                    view.hear(event)
                return await run.result()

    def _stream(self, target: Runnable[Any]) -> RunStream[Any]:
        if self.resume:
            return target.resume_stream(self.resume)
        if self.message is not None:
            return target.stream(messages=self.message, inputs=self.inputs or None)
        return target.stream(inputs=self.inputs)

    def _view(self) -> View:
        if self.quiet or not sys.stderr.isatty():
            return View(quiet=self.quiet)
        from crewrt.cli.live import LiveView

        return LiveView()

    def _paused(self, pending: HumanFeedbackPending) -> int:
        self.run_id = pending.run_id
        lines = ["Paused, waiting for a person."]
        for request in pending.requests:
            lines += ["", describe_request(request)]
            if self.checkpoint:
                store = {"store": self.checkpoint.location}
                command = command_line("runs", "answer", pending.run_id, request.id, options=store)
                lines += ["To answer:", *(f"  {command} {answer}" for answer in _ANSWERS[request.kind])]
        ending = self._how_to_resume() or "\nThe run was not saved. Run it on a terminal, or without --no-checkpoint."
        self._report("paused", "\n".join(lines) + ending, requests=pending.requests)
        return PAUSED

    def _failed(self, error: Exception) -> int:
        message = str(error) if isinstance(error, CrewrtError) else f"{type(error).__name__}: {error}"
        if isinstance(error, MissingInputError):
            message = f"{message.partition(': kickoff got only')[0]}. Give each with --input NAME=VALUE."
        if not isinstance(error, CrewrtError):  # a bug in the project, whose author needs to see where
            console.write("".join(traceback.format_exception(error)), sys.stderr)
        ending = "" if isinstance(error, ConfigurationError | CheckpointError) else self._how_to_resume()
        self._report("failed", f"Error: {message}{ending}", error=message)
        return FAILED

    def _how_to_resume(self) -> str:
        if not (self.run_id and self.checkpoint):
            return ""
        options = {"resume": self.run_id, "model": self.model, "store": self.store}
        return f"\nTo continue:\n  {command_line('run', self.target, options=options)}"

    def _report(self, status: str, for_people: str, **details: Any) -> None:
        if for_people:
            console.write(for_people + "\n", sys.stderr)
        if self.as_json:
            outcome = {"status": status, "run_id": self.run_id} | {key: _as_data(each) for key, each in details.items()}
            print_answer(json.dumps(outcome) + "\n", self.out)


def _as_text(output: Any) -> str:
    """A flow's result may be any value."""
    if isinstance(raw := getattr(output, "raw", None), str):
        return raw
    if isinstance(output, dict | list | tuple | BaseModel):
        return json.dumps(_as_data(output), indent=2, ensure_ascii=False)
    return str(output)


def _as_data(value: Any) -> Any:
    try:
        return to_jsonable_python(value, fallback=str)
    except ValueError:  # bytes that are not text, or a value that holds itself
        return str(value)
