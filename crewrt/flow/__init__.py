"""Flows: event-driven workflows around one state."""

from crewrt.errors import HumanFeedbackPending
from crewrt.flow.decorators import and_, human_feedback, listen, or_, router, start
from crewrt.flow.flow import Flow, get_flow_structure
from crewrt.flow.people import (
    HumanFeedbackProvider,
    HumanFeedbackResult,
    InputResponse,
    PendingFeedbackContext,
    flow_config,
)
from crewrt.flow.persistence import JsonFlowPersistence, SQLiteFlowPersistence, persist
from crewrt.flow.state import LAST, SUM, Counter, FlowState, Merge

__all__ = [
    "LAST",
    "SUM",
    "Counter",
    "Flow",
    "FlowState",
    "HumanFeedbackPending",
    "HumanFeedbackProvider",
    "HumanFeedbackResult",
    "InputResponse",
    "JsonFlowPersistence",
    "Merge",
    "PendingFeedbackContext",
    "SQLiteFlowPersistence",
    "and_",
    "flow_config",
    "get_flow_structure",
    "human_feedback",
    "listen",
    "or_",
    "persist",
    "router",
    "start",
]
