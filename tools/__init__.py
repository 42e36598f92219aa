"""Tools for agents."""

from crewrt.agents.cache import InMemoryToolCache
from crewrt.agents.context import ToolContext
from crewrt.agents.tools import BaseTool, StructuredTool, ToolConfirmation, tool

__all__ = ["BaseTool", "InMemoryToolCache", "StructuredTool", "ToolConfirmation", "ToolContext", "tool"]
