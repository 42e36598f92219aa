"""Act on what the results of one reply's calls ask for: more context, another state, another agent."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from crewrt import events
from crewrt.agents.dispatch import ToolUse
from crewrt.agents.results import ToolOutcome
from crewrt.errors import ConfigurationError

if TYPE_CHECKING:
    from crewrt.agents.loop import AgentRun


def steer(work: "AgentRun", uses: list[ToolUse], outcomes: list[ToolOutcome]) -> list[ToolOutcome]:
    """Of several moves the first wins. Returns the outcomes as the model should see them."""
    stage, shown, has_moved = work.open_stage(), [], False
    for use, outcome in zip(uses, outcomes, strict=True):
        effects = outcome.effects or {}
        shown.append(outcome)
        if "context" in effects:
            _add_context(work, effects["context"])
        if not effects.keys() & {"agent", "state", "escalate"}:
            continue
        if refusal := stage.refusal(effects, has_moved):
            is_only_a_move = effects.keys() & {"reason", "state", "escalate"}
            shown[-1] = (
                ToolOutcome(refusal, True) if is_only_a_move else replace(outcome, text=f"{outcome.text}\n{refusal}")
            )
            continue
        stage.apply(effects)
        has_moved = True
        if "agent" in effects and not use.replayed and work.observed():
            move = stage.trail[-1]
            work.emit(
                events.AgentHandoffEvent, from_agent=move["from"], to_agent=move["to"], reason=str(move["reason"])
            )
    return shown


def _add_context(work: "AgentRun", added: Mapping[str, Any]) -> None:
    """It reaches the rest of the agent's work and of its crew's. The caller's own dict is never changed."""
    for scope in work.lineage():
        if getattr(scope, "kind", None) not in ("agent", "task", "crew"):
            break
        options = scope.cast.options
        if not isinstance(context := options.get("context", {}), Mapping):
            raise ConfigurationError("A tool returned Result(context=...), which needs the run's context to be a dict.")
        scope.cast = replace(scope.cast, options={**options, "context": {**context, **added}})
