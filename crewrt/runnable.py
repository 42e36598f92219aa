"""`kickoff`, `stream` and `resume`, written once for everything that can be run."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypedDict, Unpack
from uuid import UUID

from crewrt import state
from crewrt.definition import checked_id, did_you_mean
from crewrt.errors import ConfigurationError, HumanFeedbackPending, ResumeMismatchError, RunConflictError
from crewrt.files import file_refs, gather_files
from crewrt.runtime.blocking import block_on, refuse_to_block
from crewrt.runtime.guests import Guest, run_apart
from crewrt.runtime.jobs import Job, outcome
from crewrt.runtime.journal import Journal, Takeover
from crewrt.runtime.keys import for_whom, key_apart, origin_at
from crewrt.runtime.run import Run, new_run_id
from crewrt.runtime.scope import Reader, current_scope, host_scope
from crewrt.runtime.step import Step
from crewrt.runtime.values import as_stored, describe_value, fingerprint_of

if TYPE_CHECKING:
    from crewrt.batch import BatchOutput
    from crewrt.runtime.stream import RunStream

Answers = Mapping[str, Any]
Batching = Literal["start", "resume"]


class LiveOptions(TypedDict, total=False):
    """Options that are never stored."""

    checkpoint: Any
    context: Any
    budget: Any
    session: Any
    memory_scope: str | int | UUID | None
    llm: Any
    response_format: Any
    confirmation_handler: Callable[..., Any] | None
    human_input_provider: Any


class SharedOptions(LiveOptions, total=False):
    input_files: Mapping[str, Any] | None
    run_id: str | None
    metadata: Mapping[str, Any] | None


class KickoffOptions(SharedOptions, total=False):
    inputs: Mapping[str, Any] | None
    messages: Any
    restore_from_state_id: str | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    max_turns: int | None
    execute_tools: bool


_NEEDED_AGAIN = ("context", "response_format", "budget", "session", "memory_scope", "llm")
_LIVE = frozenset(LiveOptions.__annotations__)
_STORED = [name for name in KickoffOptions.__annotations__ if name not in (*_LIVE, "run_id")]


def as_checkpoint(given: Any) -> Any:
    if given is None or isinstance(given, bool):
        return state.CheckpointConfig() if given else None
    if isinstance(given, state.CheckpointConfig):
        return given
    raise ConfigurationError(
        "checkpoint= takes True or a CheckpointConfig, as in CheckpointConfig(location='runs.db')."
    )


class Runnable[T]:
    """A subclass plans its top step; the rest is here."""

    run_kind: ClassVar[str]
    first_option: ClassVar[str] = "inputs"
    """The option that kickoff takes by position."""
    accepted_options: ClassVar[frozenset[str]] = frozenset(
        {"inputs", "input_files", "run_id", "context", "budget", "confirmation_handler", "human_input_provider"}
    ) | {"memory_scope", "metadata", "checkpoint"}

    if TYPE_CHECKING:
        checkpoint: Any
        streaming: bool

        @property
        def run_name(self) -> str: ...

        def plan_run(self, options: Mapping[str, Any]) -> Step[T]: ...

    async def kickoff(self, first: Any = None, /, **options: Unpack[KickoffOptions]) -> T:
        """Run to the end and return the output. A crew takes `inputs` first, and an agent text or `messages`."""
        return await self._finish(self.starter(first, options))

    kickoff_async = akickoff = kickoff

    def kickoff_sync(self, first: Any = None, /, **options: Unpack[KickoffOptions]) -> T:
        """`kickoff` for code that is not async."""
        return self._finish_sync(self.starter(first, options), "kickoff")

    def stream(
        self, first: Any = None, /, *, drafts: bool = False, **options: Unpack[KickoffOptions]
    ) -> "RunStream[T]":
        """Use as `async with x.stream(...) as run`. With `drafts`, text flows before the hooks have passed it."""
        return _stream(self.starter(first, options), drafts)

    async def kickoff_for_each(
        self,
        inputs: Iterable[Any],
        *,
        max_concurrency: int = 16,
        return_exceptions: bool = False,
        resume: bool = False,
        **options: Unpack[SharedOptions],
    ) -> "BatchOutput[T]":
        """One run for each item. A failure stops no other run; it is raised at the end, in a `BatchError`.

        With a `run_id`, the runs are `<run_id>-0`, `<run_id>-1` and so on; `resume` continues those that are saved.
        """
        from crewrt.batch import run_batch

        if isinstance(inputs, Mapping | str):
            raise ConfigurationError("kickoff_for_each takes a list, with the inputs of one run in each item.")
        items, batch_id = list(inputs), options.get("run_id")
        if resume and not (batch_id and options.get("checkpoint", self.checkpoint)):
            raise ConfigurationError("To resume a batch, give it the same checkpoint and run_id as before.")
        batch: Batching | None = "resume" if resume else "start" if batch_id else None
        shared = {**options, "input_files": file_refs(options.get("input_files")) or None}

        async def run_one(index: int) -> T:
            given = {**shared, "run_id": batch_id and f"{batch_id}-{index}"}
            start = self.for_one_run().starter(items[index], given, batch=batch)
            return await outcome(start(None))  # type: ignore[no-any-return]

        return await run_batch(
            run_one, len(items), max_concurrency=max_concurrency, return_exceptions=return_exceptions
        )

    kickoff_for_each_async = akickoff_for_each = kickoff_for_each

    def kickoff_for_each_sync(self, inputs: Iterable[Any], **options: Any) -> "BatchOutput[T]":
        return block_on(lambda: self.kickoff_for_each(inputs, **options), "kickoff_for_each")

    async def resume(
        self,
        run: str | HumanFeedbackPending,
        answers: Answers | None = None,
        *,
        takeover: bool = False,
        **options: Unpack[LiveOptions],
    ) -> T:
        """Continue a paused, failed or killed run. `takeover` takes it even from a process that is alive."""
        return await self._finish(self.resumer(run, answers, takeover, options))

    def resume_sync(
        self,
        run: str | HumanFeedbackPending,
        answers: Answers | None = None,
        *,
        takeover: bool = False,
        **options: Unpack[LiveOptions],
    ) -> T:
        return self._finish_sync(self.resumer(run, answers, takeover, options), "resume")

    def resume_stream(
        self,
        run: str | HumanFeedbackPending,
        answers: Answers | None = None,
        *,
        takeover: bool = False,
        drafts: bool = False,
        **options: Unpack[LiveOptions],
    ) -> "RunStream[T]":
        """`resume` as a stream, which carries what happens from here on."""
        return _stream(self.resumer(run, answers, takeover, options), drafts)

    def _finish(self, start: Starter) -> Awaitable[T]:
        return self._begin_stream(start) if self.streaming else outcome(start(None))

    async def _begin_stream(self, start: Starter) -> T:
        stream = _stream(start, drafts=False)
        stream.start()
        return stream  # type: ignore[return-value]

    def _finish_sync(self, start: Starter, name: str) -> T:
        if self.streaming and current_scope() is None:
            from crewrt.runtime.stream import BlockingStream

            refuse_to_block(name)
            return BlockingStream(_stream(start, drafts=False))  # type: ignore[return-value]
        return block_on(lambda: outcome(start(None)), name)  # type: ignore[no-any-return]

    def starter(self, first: Any, given: Mapping[str, Any], *, batch: Batching | None = None) -> Starter:
        """A function that starts a run and returns its job at once. Every way in is built on this and `resumer`."""
        options = self._checked(given, self.accepted_options)
        if first is not None and options.setdefault(self.first_option, first) is not first:
            raise TypeError(f"kickoff got {self.first_option!r} twice.")
        run_id, config = options.pop("run_id", None), as_checkpoint(options.pop("checkpoint", self.checkpoint))
        if run_id is not None:
            checked_id(run_id, "A run_id")
        if not isinstance(options.get("inputs", {}), Mapping):
            raise ConfigurationError("inputs must map placeholder names to values, as in inputs={'topic': 'bees'}.")
        gather_files(options)
        own_name = self._own_name(options, run_id)

        def start(reader: Reader | None) -> Job:
            stored, host = {name: options[name] for name in _STORED if name in options}, host_scope()
            digest = fingerprint_of(self.run_name, describe_value(stored)) if host or batch else ""
            if host and own_name is None:
                guest = self._planned(options, reader)
                guest.known_fingerprint, guest.for_whom = digest, for_whom(host, options, self._outline())
                return Guest(host, guest)
            if config:
                stored = self._store_request(stored)
            step = self._planned({**options, **(self._load_request(stored) if config else stored)}, reader)
            key = key_apart(host, fingerprint_of(digest, own_name)) if host else ""
            origin = origin_at(host, key) if host else digest or None
            named = run_id or self._new_run_id(options, origin)
            header = {
                "run_id": named,
                "kind": self.run_kind,
                "name": self.run_name,
                "request": {**stored, "needs": [name for name in _NEEDED_AGAIN if name in options]},
            }

            async def opening() -> tuple[Journal, Step[T]]:
                if not config:
                    return Journal(header), step
                return await config.begin(header, origin, rejoin=bool(host) or batch == "resume"), step

            return run_apart(host, key, named, self.run_name, opening) if host else Run(named, self.run_name, opening)

        return start

    def resumer(
        self, run: str | HumanFeedbackPending, answers: Answers | None, takeover: Takeover, given: Mapping[str, Any]
    ) -> Starter:
        options = self._checked(given, self.accepted_options & _LIVE)
        config = as_checkpoint(options.pop("checkpoint", self.checkpoint))
        run_id, carried = (run.run_id, run.journal) if isinstance(run, HumanFeedbackPending) else (run, None)

        def start(reader: Reader | None) -> Job:
            async def opening() -> tuple[Journal, Step[T]]:
                if carried:
                    journal = _reopen(carried)
                else:
                    journal = await (config or self._saved_in()).reopen(run_id, takeover=takeover)
                try:
                    step = self._planned(self._options_to_resume(journal, options), reader)
                    await _record_answers(journal, answers)
                except BaseException:
                    await journal.close(journal.status)
                    raise
                return journal, step

            return Run(run_id, self.run_name, opening)

        return start

    def _outline(self) -> Any:
        """What sets it apart from others of its name, such as one that was made for another user."""
        return None

    def _own_name(self, options: Mapping[str, Any], run_id: str | None) -> str | None:
        """With one, it is a run of its own even if it starts inside another."""
        return run_id

    def _new_run_id(self, options: Mapping[str, Any], origin: str | None) -> str:
        return new_run_id()

    def _store_request(self, request: dict[str, Any]) -> dict[str, Any]:
        return as_stored(request, "What kickoff was given")  # type: ignore[no-any-return]

    def _load_request(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored

    def for_one_run(self) -> Runnable[T]:
        """Itself, unless an instance serves only one run."""
        return self

    def _saved_in(self) -> state.CheckpointConfig:
        if self.checkpoint:
            return self.checkpoint  # type: ignore[no-any-return]
        raise ConfigurationError(
            f"This {self.run_kind} has no checkpoint, so it has no saved runs. Set checkpoint=True; or, to continue "
            "a pause in this process, pass the HumanFeedbackPending itself: resume(pending, answers=...)."
        )

    def _options_to_resume(self, journal: Journal, options: dict[str, Any]) -> dict[str, Any]:
        header = journal.header
        run_id, request = header["run_id"], dict(header["request"])
        if (header["kind"], header["name"]) != (self.run_kind, self.run_name):
            raise ResumeMismatchError(
                f"Run {run_id!r} belongs to the {header['kind']} {header['name']!r}, not to the {self.run_kind} "
                f"{self.run_name!r}. Resume it on the one that started it."
            )
        for name in request.pop("needs"):
            if name not in options:
                raise ConfigurationError(
                    f"Run {run_id!r} was started with a {name}, which is never stored. "
                    f"Give it again: resume(..., {name}=...)."
                )
        return {**(request if journal.claim is None else self._load_request(request)), **options}

    def _planned(self, options: dict[str, Any], reader: Reader | None) -> Step[T]:
        step = self.plan_run(options)
        step.options = {name: options[name] for name in options.keys() & _LIVE}
        if reader is not None:
            step.own_reader, reader.step = reader, step
        return step

    def _public_class(self) -> type:
        """The one that the user made, for errors to name."""
        return type(self)

    def _checked(self, given: Mapping[str, Any], accepted: frozenset[str]) -> dict[str, Any]:
        for name in given.keys() - accepted:
            cls = self._public_class()
            is_field = name in getattr(cls, "model_fields", ())
            fix = f" Give it as {cls.__name__}(..., {name}=...)." if is_field else did_you_mean(name, accepted)
            raise TypeError(f"{cls.__name__} takes no option {name!r} here.{fix}")
        return {name: value for name, value in given.items() if value is not None}


Starter = Callable[[Reader | None], Job]


def _stream(start: Starter, drafts: bool) -> "RunStream[Any]":
    from crewrt.runtime.stream import RunStream

    return RunStream(start, drafts=drafts)


def _reopen(journal: Journal) -> Journal:
    if journal.in_use:
        raise RunConflictError(f"Run {journal.header['run_id']!r} is being resumed already. Wait for that to end.")
    journal.in_use = True
    return journal.load(())


async def _record_answers(journal: Journal, answers: Answers | None) -> None:
    if answers:
        from crewrt.runtime.answers import record_answers

        await record_answers(journal, answers)
