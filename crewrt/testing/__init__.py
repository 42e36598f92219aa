"""Models for tests: one that follows a script, and one that replays a saved run."""

from crewrt.llm.messages import Reply, ToolCall
from crewrt.testing.replay import ReplayLLM
from crewrt.testing.scripted import ScriptedLLM

__all__ = ["ReplayLLM", "Reply", "ScriptedLLM", "ToolCall"]
