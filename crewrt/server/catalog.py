"""What is served, and how an order from a client becomes a kickoff or a resume of it."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from crewrt.agents.sessions import Session
from crewrt.definition import did_you_mean
from crewrt.errors import ConfigurationError
from crewrt.flow import Flow
from crewrt.llm.messages import text_of
from crewrt.runnable import Runnable, Starter
from crewrt.runtime.run import new_run_id
from crewrt.server.callers import Refusal, prefix_of
from crewrt.state.config import CheckpointConfig
from crewrt.state.history import RuntimeState


@dataclass(frozen=True, slots=True)
class Order:
    """What a run was started as. It is stored with the run, so that any process can go on with it."""

    name: str
    owner: str | None = None
    session: str | None = None
    detailed: bool = False
    attached: bool = False
    """It ends with its client's connection, so nobody waits for it after a restart."""

    @classmethod
    def of(cls, state: RuntimeState) -> Self | None:
        return cls(**state.metadata["order"]) if "order" in state.metadata else None


class Catalog:
    def __init__(self, targets: Mapping[str, Any] | Iterable[Any], max_sessions: int = 10_000) -> None:
        if isinstance(targets, Runnable | type):
            targets = [targets]
        pairs = targets.items() if isinstance(targets, Mapping) else [(None, target) for target in targets]
        self.targets: dict[str, Runnable[Any]] = {}
        self._flow_classes: dict[str, type[Flow[Any]]] = {}
        for name, target in pairs:
            self._add(name, target)
        if not self.targets:
            raise ConfigurationError("There is nothing to serve. Give at least one agent, crew or flow.")
        self._sessions: dict[str, Session] = {}
        self._max_sessions = max_sessions

    def _add(self, name: str | None, given: Any) -> None:
        is_class = isinstance(given, type) and issubclass(given, Flow)
        target = given() if is_class else given
        if not isinstance(target, Runnable):
            raise ConfigurationError(f"Only agents, crews and flows can be served, not a {type(given).__name__}.")
        name = name or target.run_name
        if name in self.targets:
            raise ConfigurationError(f"Two to serve are named {name!r}. Pass a dict that gives each its own name.")
        self.targets[name] = target
        if is_class:
            self._flow_classes[name] = given

    def name_for(self, given: str) -> str:
        """The name that it is served under, or else its own, if only one has that."""
        if given in self.targets:
            return given
        wanted = given.casefold()
        names = [name for name, each in self.targets.items() if wanted in (name.casefold(), each.run_name.casefold())]
        if len(names) != 1:
            hint = did_you_mean(given[:100], self.targets)
            raise Refusal(404, "model_not_found", f"Nothing named {given[:100]!r} is served here.{hint}")
        return names[0]

    def names_of(self, kind: str, run_name: str) -> list[str]:
        return [name for name, each in self.targets.items() if (each.run_kind, each.run_name) == (kind, run_name)]

    def instance(self, name: str) -> Runnable[Any]:
        """A flow's instance is one run."""
        if name not in self._flow_classes:
            return self.targets[name].for_one_run()
        flow = self._flow_classes[name]()
        flow.checkpoint = self.targets[name].checkpoint
        return flow

    def checkpoints(self) -> list[CheckpointConfig]:
        configs = [target.checkpoint for target in self.targets.values() if target.checkpoint]
        return list({config.store: config for config in configs}.values())

    def starter(
        self, target: Runnable[Any], order: Order, context: Any, request: Mapping[str, Any], run_id: str | None
    ) -> Starter:
        """`request` has the client's `inputs`, `messages` or both."""
        prefix, inputs, messages = prefix_of(order.owner), request.get("inputs"), request.get("messages")
        options = {**self._live_options(target, order, context), "metadata": {"order": asdict(order)}}
        options["run_id"] = prefix + (run_id or new_run_id())
        if target.run_kind == "agent":
            if not messages:
                raise Refusal(400, "invalid_request", f"{order.name!r} is an agent, so it needs a message.")
            return target.starter(messages, {**options, "inputs": inputs})
        inputs = {**(inputs or {}), **({"message": _last_text(messages)} if messages else {})}
        if getattr(target, "persistence", None):  # its id says whose saved state the run starts from
            state_id = str(inputs.get("id") or options["run_id"]).removeprefix(prefix)
            inputs["id"], options["run_id"] = prefix + state_id, None
        return target.starter(inputs, options)

    def resumer(
        self, target: Runnable[Any], order: Order, context: Any, run: Any, answers: Any, *, takeover: bool = False
    ) -> Starter:
        return target.resumer(run, answers, takeover, self._live_options(target, order, context))

    def _live_options(self, target: Runnable[Any], order: Order, context: Any) -> dict[str, Any]:
        options = {"context": context, "memory_scope": order.owner}
        if order.session is not None:
            if "session" not in target.accepted_options:
                raise Refusal(400, "invalid_request", f"{order.name!r} is a flow, which takes no session.")
            options["session"] = self._session(prefix_of(order.owner) + order.session, target.checkpoint)
        return options

    def _session(self, key: str, store: CheckpointConfig | None) -> Session:
        if store:
            return Session(key, store=store)
        if key not in self._sessions and len(self._sessions) >= self._max_sessions:
            advice = "Delete one, or give the server a store."
            raise Refusal(429, "too_many_sessions", f"{self._max_sessions} sessions are in memory. {advice}")
        return self._sessions.get(key) or self._sessions.setdefault(key, Session(key))

    async def sessions_named(self, owner: str | None, name: str) -> list[Session]:
        """One for each place that holds it."""
        key = prefix_of(owner) + name
        stored = [await Session(key, store=store).load() for store in self.checkpoints()]
        found = [session for session in stored if session.discussions]
        if not (found := [*found, *filter(None, [self._sessions.get(key)])]):
            raise Refusal(404, "not_found", "There is no such session.")
        return found

    async def erase_session(self, owner: str | None, name: str) -> None:
        for session in await self.sessions_named(owner, name):
            await session.clear()
            self._sessions.pop(session.id, None)


def _last_text(messages: Any) -> str:
    return messages if isinstance(messages, str) else text_of(messages[-1].get("content"))
