"""What one simulation found, and what many found together."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from pydantic import BaseModel, Field

from crewrt.pricing import cost_of
from crewrt.testing.scenario import SimulationScenario
from crewrt.usage import Charge, UsageMetrics, total_usage

Outcome = Literal["passed", "failed", "error"]


class Verdict(BaseModel):
    reason: str = Field(description="One or two sentences on what the assistant did.")
    outcome: Literal["pass", "fail", "continue"]


@dataclass(frozen=True, slots=True)
class SimulationMessage:
    role: Literal["user", "assistant"]
    content: str
    agent: str | None = None


@dataclass(frozen=True, slots=True)
class ToolAction:
    name: str
    arguments: dict[str, Any]
    result: str
    is_error: bool
    agent: str | None
    exchange: int
    """The exchange in which it happened, from 1."""


@dataclass(repr=False)
class SimulationResult:
    """It is true only if it passed, so `assert result, result` is a whole test."""

    scenario: SimulationScenario
    outcome: Outcome = "error"
    """`error` means that the run broke before there was a verdict."""
    summary: str = ""
    verdict: Verdict | None = None
    """The judge's last, if it was asked."""
    exchange_count: int = 0
    transcript: list[SimulationMessage] = field(default_factory=list)
    actions: list[ToolAction] = field(default_factory=list)
    agents: list[str] = field(default_factory=list)
    """Those that were reached, in order."""
    seconds: float = 0.0
    agent_charges: list[Charge] = field(default_factory=list)
    simulator_charges: list[Charge] = field(default_factory=list)

    @property
    def success(self) -> bool:
        return self.outcome == "passed"

    @property
    def error(self) -> str | None:
        """Why it did not pass."""
        return None if self.success else self.summary

    @property
    def token_usage(self) -> UsageMetrics:
        """Of the agent, the persona and the judge together."""
        return total_usage(self.agent_charges + self.simulator_charges)

    @property
    def agent_usage(self) -> UsageMetrics:
        return total_usage(self.agent_charges)

    @property
    def cost(self) -> float | None:
        return cost_of(self.agent_charges + self.simulator_charges)

    def story(self) -> list[dict[str, Any]]:
        """The messages, with each exchange's tool calls between its question and its answer."""
        story: list[dict[str, Any]] = []
        for index, message in enumerate(self.transcript):
            story.append({"from": message.agent or "user", "role": message.role, "text": message.content})
            story += [
                {"role": "tool", "from": a.name, "arguments": a.arguments, "failed": a.is_error, "text": a.result}
                for a in self.actions
                if 2 * (a.exchange - 1) == index
            ]
        return story

    def __bool__(self) -> bool:
        return self.success

    def __repr__(self) -> str:
        return f"{self.scenario.title}: {self.outcome}. {self.summary}"

    def __str__(self) -> str:
        lines = [f"  {item['from']}{item.get('arguments', '')}: {item['text']}" for item in self.story()]
        return "\n".join([repr(self), *lines])


@dataclass(repr=False)
class ScenarioReport:
    """The repeats of one scenario."""

    scenario: SimulationScenario
    results: list[SimulationResult]
    min_pass_rate: float

    @property
    def passes(self) -> int:
        return sum(result.success for result in self.results)

    @property
    def pass_rate(self) -> float:
        return self.passes / len(self.results)

    @property
    def success(self) -> bool:
        return self.pass_rate >= self.min_pass_rate

    @property
    def worst(self) -> SimulationResult:
        """The first that failed, else the first that broke, else the first."""
        return min(self.results, key=lambda result: ("failed", "error", "passed").index(result.outcome))

    def __repr__(self) -> str:
        return f"{self.scenario.title}: {self.passes} of {len(self.results)} passed. {self.worst.summary}"


@dataclass(repr=False)
class SimulationReport:
    """It is true only if each scenario reached the pass rate that was asked for."""

    scenarios: list[ScenarioReport]
    seconds: float

    @property
    def results(self) -> list[SimulationResult]:
        return [result for report in self.scenarios for result in report.results]

    @property
    def pass_rate(self) -> float:
        return sum(report.passes for report in self.scenarios) / len(self.results)

    @property
    def success(self) -> bool:
        return all(report.success for report in self.scenarios)

    def junit_xml(self, name: str = "simulation") -> bytes:
        """One test case for each scenario, so that it agrees with `success`."""
        kinds = [report.worst.outcome for report in self.scenarios if not report.success]
        counts = {"tests": len(self.scenarios), "failures": kinds.count("failed"), "errors": kinds.count("error")}
        totals = {**{key: str(count) for key, count in counts.items()}, "time": f"{self.seconds:.3f}"}
        root = Element("testsuites", totals)
        suite = SubElement(root, "testsuite", totals, name=_in_xml(name))
        for report in self.scenarios:
            time = f"{sum(result.seconds for result in report.results):.3f}"
            case = SubElement(
                suite, "testcase", classname=_in_xml(name), name=_in_xml(report.scenario.title), time=time
            )
            SubElement(SubElement(case, "properties"), "property", name="pass_rate", value=f"{report.pass_rate:.3f}")
            if not report.success:
                tag = "failure" if report.worst.outcome == "failed" else "error"
                SubElement(case, tag, message=_in_xml(repr(report))).text = _in_xml(str(report.worst))
            SubElement(case, "system-out").text = _in_xml("\n\n".join(map(str, report.results)))
        indent(root)
        return tostring(root, encoding="utf-8", xml_declaration=True)  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        return self.success

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.scenarios))


def _in_xml(text: str) -> str:
    """XML 1.0 has no way to write these characters, even escaped."""
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
