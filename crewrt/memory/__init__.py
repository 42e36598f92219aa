"""What agents remember, by scope."""

from crewrt.memory.memory import Memory, MemoryRecord, MemoryScope

__all__ = ["Memory", "MemoryRecord", "MemoryScope"]
