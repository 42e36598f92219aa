"""The events of flows and their methods. A `state` on them is a snapshot that must not be changed."""

from typing import Any

from crewrt.events.base import LIVE, StepCompletedEvent, StepFailedEvent, StepPausedEvent, StepStartedEvent
from crewrt.events.lifecycle import HumanFeedbackReceivedEvent, HumanFeedbackRequestedEvent


class FlowStartedEvent(StepStartedEvent):
    type: str = "flow_started"
    flow_name: str
    inputs: Any = LIVE


class FlowFinishedEvent(StepCompletedEvent):
    type: str = "flow_finished"
    flow_name: str
    result: Any = LIVE
    state: Any = LIVE


class FlowFailedEvent(StepFailedEvent):
    type: str = "flow_failed"
    flow_name: str


class FlowPausedEvent(StepPausedEvent):
    type: str = "flow_paused"
    flow_name: str
    flow_id: str


class MethodExecutionStartedEvent(StepStartedEvent):
    type: str = "method_execution_started"
    flow_name: str
    method_name: str
    params: Any = LIVE
    state: Any = LIVE


class MethodExecutionFinishedEvent(StepCompletedEvent):
    type: str = "method_execution_finished"
    flow_name: str
    method_name: str
    result: Any = LIVE
    state: Any = LIVE


class MethodExecutionFailedEvent(StepFailedEvent):
    type: str = "method_execution_failed"
    flow_name: str
    method_name: str


class MethodExecutionPausedEvent(StepPausedEvent):
    type: str = "method_execution_paused"
    flow_name: str
    method_name: str


class FlowInputRequestedEvent(HumanFeedbackRequestedEvent):
    type: str = "flow_input_requested"


class FlowInputReceivedEvent(HumanFeedbackReceivedEvent):
    type: str = "flow_input_received"
