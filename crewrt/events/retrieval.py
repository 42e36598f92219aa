"""The events of memory and knowledge."""

from crewrt.events.base import StepCompletedEvent, StepFailedEvent, StepStartedEvent


class MemoryQueryStartedEvent(StepStartedEvent):
    type: str = "memory_query_started"
    query: str


class MemoryQueryCompletedEvent(StepCompletedEvent):
    type: str = "memory_query_completed"
    query: str
    results: list[str]


class MemoryQueryFailedEvent(StepFailedEvent):
    type: str = "memory_query_failed"
    query: str


class MemorySaveStartedEvent(StepStartedEvent):
    type: str = "memory_save_started"
    value: str


class MemorySaveCompletedEvent(StepCompletedEvent):
    type: str = "memory_save_completed"
    value: str


class MemorySaveFailedEvent(StepFailedEvent):
    type: str = "memory_save_failed"
    value: str


class KnowledgeQueryStartedEvent(StepStartedEvent):
    type: str = "knowledge_query_started"
    query: str


class KnowledgeQueryCompletedEvent(StepCompletedEvent):
    type: str = "knowledge_query_completed"
    query: str
    results: list[str]


class KnowledgeQueryFailedEvent(StepFailedEvent):
    type: str = "knowledge_query_failed"
    query: str
