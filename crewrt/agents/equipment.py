"""The model and tools that the speaking agent works with, and how it is told to use them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from crewrt.agents.signatures import legal_name
from crewrt.agents.tools import BaseTool, is_toolset, tools_by_name
from crewrt.errors import ConfigurationError
from crewrt.llm.model import LLM, as_llm

if TYPE_CHECKING:
    from crewrt.agents.loop import AgentRun


def model_of(work: "AgentRun") -> LLM:
    """Kickoff's choice wins, then the last escalation's."""
    stronger = [each.llm for each in work.stage.escalations if each.llm is not None] if work.stage else []
    chosen = work.cast.options.get("llm", stronger[-1] if stronger else None)
    return work.agent.model if chosen is None else as_llm(chosen)


async def tools_of(work: "AgentRun") -> dict[str, BaseTool]:
    """Where the runtime adds a tool, one of the user's by that name wins."""
    agent, brief = work.agent, work.brief
    given = [*((agent is work.entry and brief.tools) or (*agent.tools, *agent.mcps))]
    if work.stage:
        from crewrt.agents.steering_tools import tools_on

        given += tools_on(work.stage)
    for toolset in filter(is_toolset, given[:]):
        given += await toolset.get_tools()
    tools = tools_by_name(given)
    if brief.extra_tools or work.file_reader:
        tools = tools_by_name(filter(None, [*brief.extra_tools, work.file_reader])) | tools
    if work.retrieval or agent.retrieves or work.entry.retrieves or getattr(work.cast.crew, "retrieves", False):
        from crewrt.agents.retrieval import Retrieval

        work.retrieval = work.retrieval or Retrieval(work)
        tools = tools_by_name(work.retrieval.tools()) | tools
    return tools


def offer_files(work: "AgentRun", files: Mapping[str, Any]) -> str:
    """Returns the name of the tool that reads on in them."""
    from crewrt.agents.attachments import read_file_tool

    work.files = {**work.files, **files}
    name = "read_file" if work.tools.get("read_file") in (None, work.file_reader) else "read_input_file"
    reader = read_file_tool(work.files, name)
    if work.tools.get(name) in (None, work.file_reader):
        work.tools[name] = reader
    work.file_reader = reader
    return name


def tool_choice(work: "AgentRun") -> str | None:
    choice: str | None = work.brief.options.get("tool_choice", work.agent.tool_choice)
    if choice is None or choice in ("auto", "none"):
        return choice
    since = 0 if "tool_choice" in work.brief.options else work.calls_before
    if len(work.tool_results) > since:  # forcing every turn would never end
        return None
    if choice != "required" and legal_name(choice) not in work.tools:
        raise ConfigurationError(f"tool_choice is {choice!r}. Use auto, none, required or one of {list(work.tools)}.")
    return legal_name(choice)


def parallel_calls(work: "AgentRun") -> bool | None:
    allowed: bool | None = work.brief.options.get("parallel_tool_calls", work.agent.parallel_tool_calls)
    return allowed
