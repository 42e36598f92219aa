"""`Flow`: methods that trigger each other, around one state."""

import inspect
import os
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from copy import copy
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack, get_args, get_origin
from uuid import UUID, uuid4

from pydantic import BaseModel, create_model

from crewrt.errors import AnswerError, ConfigurationError, HumanFeedbackPending, RunConflictError
from crewrt.flow import saving
from crewrt.flow.decorators import marks_of
from crewrt.flow.first_state import unvalidated
from crewrt.flow.graph import Graph
from crewrt.flow.history import History
from crewrt.flow.inputs import check_input_names, check_keywords
from crewrt.flow.kickoff import FlowRun
from crewrt.flow.method import MethodRun
from crewrt.flow.persistence import flow_id_of, latest_run, new_run_for, other_paused_runs, run_meant_by
from crewrt.flow.state import Merge, SharedState
from crewrt.llm.budgets import Budget
from crewrt.pricing import cost_of
from crewrt.runnable import Answers, Batching, LiveOptions, Runnable, Starter, as_checkpoint
from crewrt.runtime.blocking import block_on
from crewrt.runtime.codec import build, pack, parts_of, unpack
from crewrt.runtime.copies import clone
from crewrt.runtime.guests import Guest
from crewrt.runtime.jobs import outcome
from crewrt.runtime.journal import Takeover
from crewrt.runtime.scope import active_scope, host_scope
from crewrt.threads import in_thread, running_loop
from crewrt.usage import Charge, UsageMetrics, total_usage

if TYPE_CHECKING:
    from crewrt.flow.people import HumanFeedbackResult, PendingFeedbackContext

_SETTINGS = ("verbose", "budget", "max_method_calls", "input_provider", "human_input_provider", "confirmation_handler")


class Flow[S = dict[str, Any]](Runnable[Any]):
    """Subclass `Flow`, or `Flow[Model]` for a typed state. An instance is one run, so make one for each.

    Each setting may be a class attribute or a keyword. Other keywords are first values of the state.
    """

    run_kind: ClassVar[str] = "flow"
    accepted_options: ClassVar[frozenset[str]] = Runnable.accepted_options - {"checkpoint"} | {"restore_from_state_id"}

    name: str | None = None
    initial_state: Any = None
    """A model class or instance, or a dict."""
    state_merge: Mapping[str, Merge] = {}
    state_version: int = 1
    """Raise it when a field changes its meaning, and older runs are refused."""
    max_method_calls: int = 100
    checkpoint: Any = None
    persistence: Any = None
    """A checkpoint from which `inputs={"id": ...}` also loads that id's last state."""
    id_prefix = ""
    """Goes before a persisted id in the store, to keep one user's ids apart from another's."""
    client_inputs: Sequence[str] = ()
    """The inputs that a server's users may give. They set the state, so there are none by default."""
    streaming = False
    verbose = False
    budget: Any = None
    input_provider: Any = None
    human_input_provider: Any = None
    confirmation_handler: Any = None

    _graph: ClassVar[Graph]
    _state_model: ClassVar[type[BaseModel] | None] = None
    _running: FlowRun | None = None
    _charges: Sequence[Charge] = ()
    _run_id: str | None = None
    _pending: HumanFeedbackPending | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = vars(cls)
        if isinstance(own.get("stream"), bool):
            cls.streaming = own["stream"]
            del cls.stream
        for name in _SETTINGS:  # a function is a setting here, not a method
            if inspect.isfunction(own.get(name)) and not marks_of(own[name]):
                setattr(cls, name, staticmethod(own[name]))
        cls._graph = Graph(cls)
        for name in cls._graph.methods.keys() & {"kickoff", "state", "name", "checkpoint", "persistence", *_SETTINGS}:
            raise ConfigurationError(f"Flow uses the name {name!r} itself. Rename the method {cls.__name__}.{name}.")
        for method in cls._graph.methods.values():
            cls.persistence = marks_of(method.function).get("persistence", cls.persistence)
        cls._state_model = _model_of(cls)

    def __init__(
        self, persistence: Any = None, *, checkpoint: Any = None, stream: bool | None = None, **values: Any
    ) -> None:
        values = _without_empty_id(values)
        for name in values.keys() & _SETTINGS:
            is_field = name == "budget" and name in getattr(self._state_model, "model_fields", ())
            if not is_field or isinstance(values[name], Budget):  # a trip has a budget too
                setattr(self, name, values.pop(name))
        for name in ("tracing", "suppress_flow_events"):  # CrewAI's switches for its telemetry and its console
            values.pop(name, None)
        self.streaming = self.streaming if stream is None else stream
        self.persistence = as_checkpoint(self.persistence if persistence is None else persistence)
        self.checkpoint = as_checkpoint(self.persistence or self.checkpoint if checkpoint is None else checkpoint)
        initial = values.pop("initial_state", self.initial_state)
        self._keywords, self._initial = values, initial
        if values:
            check_keywords(self, values, (*_SETTINGS, "checkpoint", "persistence", "stream", "initial_state"))
        values = clone({**(parts_of(initial) or {}), **values})
        model = self._state_model
        id_field = model.model_fields["id"] if model else None
        self._owns_id = not values.get("id") and (id_field is None or id_field.annotation in (str, UUID))
        self._begin_with(values | ({"id": self._as_id(str(uuid4()))} if self._owns_id else {}))

    @property
    def state(self) -> S:
        """In a method, that method's view; elsewhere, what the finished methods have made of it."""
        if step := self._method_in_progress():
            return step.state_for(active_scope.get() or step)  # type: ignore[no-any-return]
        if self._running is not None and running_loop() is None:  # a thread that a method started has no context
            steps = list(self._running.in_progress.values())
            return steps[0].state() if len(steps) == 1 else self._shared.stray_view()  # type: ignore[no-any-return]
        return self._shared.outside_view()  # type: ignore[no-any-return]

    @property
    def token_usage(self) -> UsageMetrics:
        """Of its latest run, with all that ran inside it."""
        return total_usage(self._charges)

    usage_metrics = token_usage

    @property
    def cost(self) -> float | None:
        return cost_of(self._charges)

    @property
    def flow_id(self) -> str:
        return str((parts_of(self._shared.version.value) or {}).get("id") or self._run_id or "")

    @property
    def run_name(self) -> str:
        return self.name or type(self).__name__

    @property
    def execution_trace(self) -> list[dict[str, Any]]:
        return list(self._history.trace)

    @property
    def method_outputs(self) -> list[Any]:
        return [entry["output"] for entry in self._history.trace]

    @property
    def method_execution_counts(self) -> dict[str, int]:
        return dict(Counter(entry["method_name"] for entry in self._history.trace))

    @property
    def completed_methods(self) -> list[str]:
        return list(self.method_execution_counts)

    @property
    def input_history(self) -> list[dict[str, Any]]:
        step = self._method_in_progress()
        return [*self._history.inputs, *(step.inputs if step else ())]

    @property
    def human_feedback_history(self) -> "list[HumanFeedbackResult]":
        return list(self._history.feedback)

    @property
    def last_human_feedback(self) -> "HumanFeedbackResult | None":
        return self._history.feedback[-1] if self._history.feedback else None

    @property
    def pending_feedback(self) -> "PendingFeedbackContext | None":
        return self._pending.context if self._pending else None

    def ask(self, message: str, *, metadata: dict[str, Any] | None = None, timeout: float | None = None) -> Any:
        """Ask a person, and get their text, or None after `timeout` seconds. Await it in an async method.

        If the run pauses for the answer, the method runs again from its top, with its writes to the state undone.
        """
        from crewrt.flow.people import Input, read_input

        step = self._inside("ask")

        async def asking() -> Any:
            answer = await outcome(Guest(host_scope() or step, Input(self, message, metadata or {}, timeout)))
            response = read_input(answer["answer"])
            entry = {"message": message, "response": response.text, "method_name": step.label, "metadata": metadata}
            step.inputs.append({**entry, "response_metadata": response.metadata, "timestamp": datetime.now(UTC)})
            return response.text

        return asking() if step.firing.method.is_async else block_on(asking, "self.ask")

    def kickoff_crew(self, crew: Runnable[Any], first: Any = None, /, **options: Any) -> Any:
        """Kick off a crew or agent with this flow's input files. Await it in an async method."""
        step = self._inside("kickoff_crew")
        files = {**step.kickoff.request.get("input_files", {}), **(options.pop("input_files", None) or {})}
        kickoff = crew.kickoff if step.firing.method.is_async else crew.kickoff_sync
        return kickoff(first, input_files=files or None, **options)

    async def resume(
        self,
        feedback: Any = None,
        answers: Answers | None = None,
        *,
        takeover: bool = False,
        **options: Unpack[LiveOptions],
    ) -> Any:
        """Continue this instance's run, with the answer to its one open request if it has one.

        On a new instance, pass the run's id or its `HumanFeedbackPending` instead, as for a crew.
        """
        if self.persistence and self._run_id is None and isinstance(feedback, str):
            feedback = await run_meant_by(self, feedback)
        return await self._finish(self.resumer(feedback, answers, takeover, options))

    resume_async = resume

    @classmethod
    async def from_state(cls, flow_id: str, checkpoint: Any = None, **settings: Any) -> Self:
        """An instance with the saved state and history of that id's latest run, which `resume` continues."""
        from crewrt.runtime.answers import open_requests

        flow = await in_thread(lambda: cls(**settings))  # making a checkpoint's config looks at the disk
        flow.checkpoint = await in_thread(as_checkpoint, checkpoint) or flow.checkpoint
        run_id = flow._run_id = await latest_run(flow, flow_id)
        state, flow._history, journal = await saving.load(flow, run_id)
        flow._shared = flow._share(state)
        if requests := open_requests(journal):
            flow._note_pause(HumanFeedbackPending(run_id=run_id, requests=requests))
        return flow

    @classmethod
    async def from_pending(cls, flow_id: str, checkpoint: Any = None, **settings: Any) -> Self:
        flow = await cls.from_state(flow_id, checkpoint, **settings)
        if flow._pending is None:
            raise RunConflictError(f"Flow {flow_id!r} is not waiting for anyone. To continue it, use from_state.")
        if flow._run_id != flow_id and (others := await other_paused_runs(flow, flow_id)):
            raise RunConflictError(
                f"The runs {[flow._run_id, *others]} of {flow_id!r} are all waiting, so an answer could reach the "
                "wrong one. Give from_pending the pending.run_id, or cancel those that nobody will answer."
            )
        return flow

    def to_execution_data(self) -> dict[str, Any]:
        """The state and history as JSON data, for `reload`."""
        history = self._history
        data = {"state": dict(parts_of(self.state) or {}), "execution_trace": history.trace}
        data |= {"human_feedback_history": history.feedback, "input_history": history.inputs}
        summary = {"id": self.flow_id, "flow_name": self.run_name, "completed_methods": self.completed_methods}
        return summary | {name: pack(value, name) for name, value in data.items()}

    def reload(self, data: Mapping[str, Any]) -> None:
        """Take the state and history from `to_execution_data`. A kickoff after it starts from that state."""
        state = unpack(data["state"])
        self._shared = self._share(build(self._state_model, state) if self._state_model else state)
        names = ("execution_trace", "human_feedback_history", "input_history")
        self._history = History(*(unpack(data[name]) for name in names))

    def plot(self, filename: str | os.PathLike[str] = "flow.html") -> Path:
        """Write the graph as one HTML file that works offline."""
        from crewrt.flow.plot import to_html

        path = Path(filename if str(filename).lower().endswith((".html", ".htm")) else f"{filename}.html").absolute()
        path.write_text(to_html(get_flow_structure(self)), "utf-8")
        return path

    def to_mermaid(self) -> str:
        from crewrt.flow.plot import to_mermaid

        return to_mermaid(get_flow_structure(self))

    def starter(self, first: Any, given: Mapping[str, Any], *, batch: Batching | None = None) -> Starter:
        if self.persistence:
            fresh = None if self._run_id is None else str(uuid4())
            first = _without_empty_id(first, fresh)
            given = {**given, "inputs": _without_empty_id(given.get("inputs"), fresh)}
        return super().starter(first, given, batch=batch)

    def plan_run(self, options: Mapping[str, Any]) -> FlowRun:
        if not getattr(self, "_graph", None) or not self._graph.starts:
            raise ConfigurationError(f"{self.run_name} has nowhere to begin. Decorate a method with @start().")
        if not hasattr(self, "_shared"):
            raise ConfigurationError(f"{self.run_name}.__init__ must call super().__init__().")
        check_input_names(self, options.get("inputs", {}))
        return FlowRun(self, options)

    def _new_run_id(self, options: Mapping[str, Any], origin: str | None) -> str:
        """After the state's id, so that `from_state(flow.state.id)` finds it. A persisted id names no one run."""
        inputs = options.get("inputs", {})
        given = self._persisted_id(inputs) or inputs.get("id")
        if given is None and self._owns_id and self._run_id is None and not self.persistence:
            return self.flow_id
        return new_run_for(self.flow_id if given is None else given, origin)

    def _outline(self) -> Any:
        own = {name: value for name, value in vars(self).items() if isinstance(value, str | int) and name[0] != "_"}
        return {**own, **self._keywords}

    def _own_name(self, options: Mapping[str, Any], run_id: str | None) -> str | None:
        """One that goes on from an id's state has one, or what it makes of that would not be kept."""
        flow_id = self._persisted_id(options.get("inputs", {}))
        if flow_id is not None and run_id is not None and flow_id_of(run_id) != flow_id:
            raise ConfigurationError(f"Under @persist, a run is named '{flow_id}@...'. Leave run_id out.")
        return run_id or flow_id

    def _persisted_id(self, inputs: Mapping[str, Any]) -> str | None:
        """The id whose last state a new run starts from."""
        if not self.persistence or not ("id" in inputs or "id" in self._keywords):
            return None
        return self.id_prefix + str(inputs.get("id", self.flow_id)).removeprefix(self.id_prefix)

    def for_one_run(self) -> Self:
        state = self._unused_state if self.persistence and self._run_id else self.state
        twin, values = copy(self), clone(dict(parts_of(state) or {}))
        vars(twin).update({name: _own_containers(value) for name, value in vars(self).items()})
        twin._run_id = twin._running = None
        twin._begin_with(values | ({"id": self._as_id(str(uuid4()))} if self._owns_id else {}))
        return twin

    def _begin_with(self, values: dict[str, Any]) -> None:
        model = self._state_model
        self._shared = self._share(unvalidated(model, values) if model else values)
        self._unused_state = self._shared.version.value
        self._history = History()

    def _as_id(self, text: str) -> Any:
        if self._state_model is None or self._state_model.model_fields["id"].annotation is not UUID:
            return text
        try:
            return UUID(text)
        except ValueError:
            return UUID(self.flow_id)

    def _store_request(self, request: dict[str, Any]) -> dict[str, Any]:
        return pack(clone(request), "kickoff")  # type: ignore[no-any-return]

    def _load_request(self, stored: dict[str, Any]) -> dict[str, Any]:
        return unpack(stored)  # type: ignore[no-any-return]

    def resumer(self, run: Any, answers: Answers | None, takeover: Takeover, given: Mapping[str, Any]) -> Starter:
        if self._run_id is None or isinstance(run, HumanFeedbackPending) or run == self._run_id:
            if run is None:
                raise ConfigurationError("This instance has no run to resume. Get one with from_pending or from_state.")
            return super().resumer(run, answers, takeover, given)
        if run is not None and run != self.flow_id:
            waiting = [request.id for request in self._pending.requests] if self._pending else []
            if not waiting:
                raise RunConflictError(f"Flow {self.flow_id!r} is not waiting for feedback. Call resume() with none.")
            if len(waiting) > 1:
                raise AnswerError(f"The requests {waiting} are open. Say which is which: resume(answers={{id: ...}}).")
            answers = {waiting[0]: run, **(answers or {})}
        return super().resumer(self._pending or self._run_id, answers, takeover, given)

    def _note_pause(self, pending: HumanFeedbackPending) -> None:
        from crewrt.flow.people import context_of_pause

        pending.context, self._pending = context_of_pause(self, pending), pending

    def _share(self, state: Any) -> SharedState:
        fields = self._state_model.model_fields.items() if self._state_model else ()
        declared = {name: rule for name, field in fields for rule in field.metadata if isinstance(rule, Merge)}
        return SharedState(state, {**declared, **self.state_merge})

    def _method_in_progress(self) -> MethodRun | None:
        scope = active_scope.get()
        while scope is not None and not (type(scope) is MethodRun and scope.kickoff.flow is self):
            scope = scope.parent
        return scope

    def _inside(self, name: str) -> MethodRun:
        if (step := self._method_in_progress()) is None:
            raise ConfigurationError(f"flow.{name}() works only inside a method of a flow that is running.")
        return step


def get_flow_structure(flow: Flow[Any] | type[Flow[Any]]) -> dict[str, Any]:
    """The methods as `nodes`, and what triggers what as `edges`."""
    return flow._graph.structure()


def _without_empty_id(values: Any, fresh: str | None = None) -> Any:
    """Or all who have no id yet would share the state of the id "None"."""
    if isinstance(values, Mapping) and values.get("id", 0) in (None, ""):
        return {name: value for name, value in values.items() if name != "id"} | ({"id": fresh} if fresh else {})
    return values


def _own_containers(value: Any) -> Any:
    """A list that `__init__` made must not gather what all runs put in it. Agents, clients and the like are shared."""
    if isinstance(value, list):
        return type(value)(map(_own_containers, value))
    if isinstance(value, dict):
        duplicate = copy(value)
        duplicate.update({key: _own_containers(item) for key, item in value.items() if not isinstance(item, int)})
        return duplicate
    return copy(value) if isinstance(value, set | deque) else value


def _model_of(cls: type[Flow[Any]]) -> type[BaseModel] | None:
    initial = vars(cls).get("initial_state")
    bases = [base for base in vars(cls).get("__orig_bases__", ()) if issubclass(get_origin(base) or object, Flow)]
    candidates = [*(argument for base in bases for argument in get_args(base)), initial, type(initial)]
    model = next((each for each in candidates if isinstance(each, type) and issubclass(each, BaseModel)), None)
    if model is None:
        return cls._state_model
    return model if "id" in model.model_fields else create_model(model.__name__, __base__=model, id=(str, ""))
