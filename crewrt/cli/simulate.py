"""`crewrt simulate`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from crewrt import console
from crewrt.cli import common
from crewrt.cli.printing import print_table
from crewrt.errors import ConfigurationError

if TYPE_CHECKING:
    from crewrt.testing import ScenarioReport, SimulationReport


class CannotStart(click.ClickException):
    exit_code = 2


@click.command()
@click.argument("scenarios", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("target")
@click.option("--repeat", "-n", type=click.IntRange(1), default=1, help="Run each scenario this often.")
@click.option(
    "--min-pass-rate",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    help="The share of each scenario's runs that must pass.  [default: 1]",
)
@click.option("--concurrency", "max_concurrency", type=click.IntRange(1), default=8, show_default=True)
@click.option("--max-exchanges", type=click.IntRange(1), default=10, help="For scenarios with none.  [default: 10]")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), help="Seconds for one simulation.")
@click.option("--only", metavar="NAME", multiple=True, help="Run this scenario alone. Repeatable.")
@common.model
@click.option("--persona-model", "llm", help="By default the agent's model.")
@click.option("--judge-model", "judge_llm", help="By default the persona's model.")
@click.option("--instructions", default="", help="Extra instructions for the persona and the judge.")
@click.option("--junit", type=click.Path(dir_okay=False, writable=True, path_type=Path), help="Write JUnit XML here.")
@click.option("--verbose", "-v", is_flag=True, help="Print each transcript, not only one for each failure.")
def simulate(
    scenarios: Path,
    target: str,
    only: tuple[str, ...],
    model: str | None,
    junit: Path | None,
    verbose: bool,
    **more: Any,
) -> None:
    """Play the SCENARIOS of a YAML file against an agent or crew.

    The exit status is 1 if a scenario did not pass, and 2 if they could not be run.
    """
    import asyncio
    import traceback

    from crewrt.cli.targets import load_target
    from crewrt.testing import AgentSimulator, load_scenarios

    options = {name: more.pop(name) for name in ("repeat", "min_pass_rate", "max_concurrency")}
    try:
        named = {scenario.title: scenario for scenario in load_scenarios(scenarios)}
        for name in set(only) - named.keys():
            raise ConfigurationError(f"{scenarios} has no scenario {name!r}. It has: {', '.join(named)}.")
        if junit:
            junit.parent.mkdir(parents=True, exist_ok=True)
        simulator = AgentSimulator(load_target(target, model=model), **more)
        report = asyncio.run(simulator.run_all([named[name] for name in dict.fromkeys(only or named)], **options))
    except (ConfigurationError, OSError) as error:
        raise CannotStart(console.printable(str(error))) from None
    except Exception:  # a bug in the project, which must not pass for a scenario that failed
        raise CannotStart(console.printable(traceback.format_exc())) from None
    _show(report, verbose)
    if junit:
        junit.write_bytes(report.junit_xml(scenarios.stem))
    sys.exit(0 if report else 1)


def _show(report: "SimulationReport", verbose: bool) -> None:
    for result in report.results if verbose else [each.worst for each in report.scenarios if not each.success]:
        console.write(f"{result}\n\n")
    header = "SCENARIO", "RESULT", "PASSED", "EXCHANGES", "TOKENS", "SECONDS", "SUMMARY"
    print_table(header, [_row(each) for each in report.scenarios])
    passed = sum(each.success for each in report.scenarios)
    console.write(
        f"\n{passed} of {len(report.scenarios)} scenarios passed. "
        f"Pass rate: {report.pass_rate:.0%} of {len(report.results)} runs, in {report.seconds:.1f} s.\n"
    )


def _row(report: "ScenarioReport") -> tuple[str, ...]:
    results, count = report.results, len(report.results)
    return (
        report.scenario.title,
        "passed" if report.success else report.worst.outcome,
        f"{report.passes}/{count}",
        f"{sum(result.exchange_count for result in results) / count:.3g}",
        f"{sum(result.token_usage.total_tokens for result in results) / count:,.0f}",
        f"{sum(result.seconds for result in results) / count:.1f}",
        console.shorten(report.worst.summary, 100),
    )
