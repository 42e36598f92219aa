"""Tools for agents."""

from crewrt.agents.context import ToolContext
from crewrt.agents.tools import BaseTool, StructuredTool, ToolConfirmation, tool

__all__ = ["BaseTool", "StructuredTool", "ToolConfirmation", "ToolContext", "tool"]
