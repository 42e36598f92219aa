"""What is served, and how an order from a client becomes a kickoff or a resume of it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from crewrt.definition import did_you_mean
from crewrt.errors import ConfigurationError
from crewrt.flow import Flow
from crewrt.flow.inputs import problems_with
from crewrt.llm.messages import text_of
from crewrt.runnable import Runnable, Starter
from crewrt.runtime.run import new_run_id
from crewrt.server.callers import Caller, Refusal, prefix_of
from crewrt.server.schemas import ID_PATTERN
from crewrt.server.sessions import Sessions
from crewrt.state.config import CheckpointConfig
from crewrt.state.history import RuntimeState
from crewrt.threads import in_thread


@dataclass(frozen=True, slots=True)
class Order:
    """What a run was started as. It is stored with the run, so that any process can go on with it."""

    name: str
    owner: str | None = None
    session: str | None = None
    detailed: bool = False
    attached: bool = False
    """It ends with its client's connection, so nobody waits for it after a restart."""
    has_context: bool = False

    def renamed(self, name: str) -> Self:
        return replace(self, name=name)

    @classmethod
    def of(cls, state: RuntimeState) -> Self | None:
        return cls(**state.metadata["order"]) if "order" in state.metadata else None


class Catalog:
    def __init__(self, targets: Mapping[str, Any] | Iterable[Any], store: CheckpointConfig | None = None) -> None:
        """A `store` takes the place of each one's own checkpoint."""
        if isinstance(targets, Runnable | type):
            targets = [targets]
        pairs = targets.items() if isinstance(targets, Mapping) else [(None, target) for target in targets]
        self.targets: dict[str, Runnable[Any]] = {}
        self._flow_classes: dict[str, type[Flow[Any]]] = {}
        for name, target in pairs:
            self._add(name, target)
        if not self.targets:
            raise ConfigurationError("There is nothing to serve. Give at least one agent, crew or flow.")
        self._store = store
        self.sessions = Sessions(self.checkpoints)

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

    def checkpoint_of(self, name: str) -> CheckpointConfig | None:
        return self._store or self.targets[name].checkpoint

    def checkpoints(self) -> list[CheckpointConfig]:
        return list({config.store: config for config in filter(None, map(self.checkpoint_of, self.targets))}.values())

    def new_run_id(self, order: Order, request: Mapping[str, Any], chosen: str | None) -> str:
        is_persisted = getattr(self.targets[order.name], "persistence", None)
        state_id = (request.get("inputs") or {}).get("id") if is_persisted else None
        if state_id is not None and not re.fullmatch(ID_PATTERN, str(state_id).removeprefix(prefix_of(order.owner))):
            raise Refusal(400, "invalid_request", "An id has 1 to 128 letters, digits and the signs _ . : -")
        return run_id_for(order, chosen, state_id)

    def check_inputs(self, caller: Caller, name: str, inputs: Iterable[str]) -> None:
        """A flow's inputs set its state, of which a caller may choose only what the flow has offered."""
        if caller.owner is None or not isinstance(flow := self.targets[name], Flow):
            return
        offered = [*client_inputs(flow), "message", *(["id"] if flow.persistence else ())]
        for refused in (each for each in inputs if each not in offered):
            advice = f"They may give {', '.join(offered)}; the flow's client_inputs can name more."
            raise Refusal(403, "forbidden", f"Callers may not give {name!r} the input {refused[:100]!r}. {advice}")

    async def instance(self, order: Order) -> Runnable[Any]:
        """What to start or resume one run on. Making a flow runs the app's code, and may look at the disk."""
        name = order.name
        cls = self._flow_classes.get(name)
        target = await in_thread(cls) if cls else self.targets[name].for_one_run()
        if isinstance(target, Flow):
            target.checkpoint, target.id_prefix = self.checkpoint_of(name), prefix_of(order.owner)
        return target

    def starter(
        self, target: Runnable[Any], order: Order, context: Any, request: Mapping[str, Any], run_id: str
    ) -> Starter:
        """`request` has the client's `inputs`, `messages` or both."""
        inputs, messages = request.get("inputs"), request.get("messages")
        options = {**self.live_options(order, context), "metadata": {"order": asdict(order)}, "run_id": run_id}
        if target.run_kind == "agent":
            if not messages:
                raise Refusal(400, "invalid_request", f"{order.name!r} is an agent, so it needs a message.")
            return target.starter(messages, {**options, "inputs": inputs})
        inputs = {**(inputs or {}), **({"message": _last_text(messages)} if messages else {})}
        if isinstance(target, Flow) and (problems := problems_with(target, inputs)):
            raise Refusal(400, "invalid_request", f"The inputs are not valid. {problems}")
        return target.starter(inputs, options)

    def live_options(self, order: Order, context: Any) -> dict[str, Any]:
        """What a start and each resume must be given."""
        options, store = {"context": context, "memory_scope": order.owner}, self.checkpoint_of(order.name)
        if isinstance(self.targets[order.name], Flow):
            if order.session is not None:
                raise Refusal(400, "invalid_request", f"{order.name!r} is a flow, which takes no session.")
            return options
        session = None if order.session is None else self.sessions.open(order.owner, order.session, store)
        return {**options, "checkpoint": store, "session": session}


def client_inputs(flow: Flow[Any]) -> list[str]:
    names = flow.client_inputs
    return [names] if isinstance(names, str) else list(names)


def run_id_for(order: Order, chosen: str | None, state_id: Any) -> str:
    """A persisted flow finds its last state among the runs that are named after that state."""
    prefix = prefix_of(order.owner)
    if state_id is None:
        return prefix + (chosen or new_run_id())
    return f"{prefix}{str(state_id).removeprefix(prefix)}@{chosen or new_run_id()}"


def _last_text(messages: Any) -> str:
    if isinstance(messages, str):
        return messages
    content = next((each for each in reversed(messages) if each["role"] == "user"), messages[-1]).get("content")
    if isinstance(content, list) and not all("text" in part for part in content):
        raise Refusal(400, "invalid_request", "A crew or flow takes a message of text only. Send files to an agent.")
    return text_of(content)
