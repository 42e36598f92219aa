from ..llm.messages import Reply as Reply, ToolCall as ToolCall
from .replay import ReplayLLM as ReplayLLM
from .results import (
    ScenarioReport as ScenarioReport,
    SimulationMessage as SimulationMessage,
    SimulationReport as SimulationReport,
    SimulationResult as SimulationResult,
    ToolAction as ToolAction,
    Verdict as Verdict,
)
from .scenario import SimulationScenario as SimulationScenario
from .scenario_files import load_scenarios as load_scenarios
from .scripted import ScriptedLLM as ScriptedLLM
from .simulator import AgentSimulator as AgentSimulator
