"""The events of crews, tasks, agents, model calls, tool calls and questions to people."""

from typing import Any

from crewrt.events.base import (
    LIVE,
    BaseEvent,
    StepCancelledEvent,
    StepCompletedEvent,
    StepFailedEvent,
    StepStartedEvent,
)
from crewrt.usage import UsageMetrics


class CrewKickoffStartedEvent(StepStartedEvent):
    type: str = "crew_kickoff_started"
    crew_name: str
    inputs: dict[str, Any] | None


class CrewKickoffCompletedEvent(StepCompletedEvent):
    type: str = "crew_kickoff_completed"
    crew_name: str
    output: Any
    total_tokens: int


class CrewKickoffFailedEvent(StepFailedEvent):
    type: str = "crew_kickoff_failed"
    crew_name: str


class TaskStartedEvent(StepStartedEvent):
    type: str = "task_started"
    task: Any = LIVE
    context: str


class TaskCompletedEvent(StepCompletedEvent):
    type: str = "task_completed"
    task: Any = LIVE
    output: Any


class TaskFailedEvent(StepFailedEvent):
    type: str = "task_failed"
    task: Any = LIVE


class AgentExecutionStartedEvent(StepStartedEvent):
    type: str = "agent_execution_started"
    agent: Any = LIVE
    task: Any = LIVE
    tools: Any = LIVE
    task_prompt: str


class AgentExecutionCompletedEvent(StepCompletedEvent):
    type: str = "agent_execution_completed"
    agent: Any = LIVE
    task: Any = LIVE
    output: str


class AgentExecutionErrorEvent(StepFailedEvent):
    type: str = "agent_execution_error"
    agent: Any = LIVE
    task: Any = LIVE


class LiteAgentExecutionStartedEvent(AgentExecutionStartedEvent):
    type: str = "lite_agent_execution_started"


class LiteAgentExecutionCompletedEvent(AgentExecutionCompletedEvent):
    type: str = "lite_agent_execution_completed"


class LiteAgentExecutionErrorEvent(AgentExecutionErrorEvent):
    type: str = "lite_agent_execution_error"


class AgentHandoffEvent(BaseEvent):
    type: str = "agent_handoff"
    from_agent: str
    to_agent: str
    reason: str


class LLMGuardrailStartedEvent(StepStartedEvent):
    type: str = "llm_guardrail_started"
    guardrail: str
    retry_count: int


class LLMGuardrailCompletedEvent(StepCompletedEvent):
    type: str = "llm_guardrail_completed"
    success: bool
    retry_count: int
    result: str | None = None
    error: str | None = None


class LLMCallStartedEvent(StepStartedEvent):
    type: str = "llm_call_started"
    model: str
    call_id: str
    messages: list[Any]
    tools: list[str]


class LLMCallCompletedEvent(StepCompletedEvent):
    type: str = "llm_call_completed"
    model: str
    call_id: str
    response: str
    tool_calls: list[Any]
    usage: UsageMetrics
    finish_reason: str | None


class LLMCallFailedEvent(StepFailedEvent):
    type: str = "llm_call_failed"
    model: str
    call_id: str


class LLMCallCancelledEvent(StepCancelledEvent):
    type: str = "llm_call_cancelled"
    model: str
    call_id: str
    partial_text: str
    usage: UsageMetrics


class LLMCallRetryEvent(BaseEvent):
    type: str = "llm_call_retry"
    model: str
    call_id: str
    attempt: int
    delay: float
    error: str


class LLMStreamChunkEvent(BaseEvent):
    type: str = "llm_stream_chunk"
    call_id: str
    chunk: str


class LLMThinkingChunkEvent(BaseEvent):
    type: str = "llm_thinking_chunk"
    call_id: str
    chunk: str


class LLMStreamResetEvent(BaseEvent):
    """Withdraws the chunks sent so far with this path."""

    type: str = "llm_stream_reset"
    call_id: str


class ToolUsageStartedEvent(StepStartedEvent):
    type: str = "tool_usage_started"
    tool_name: str
    tool_args: dict[str, Any]
    call_id: str


class ToolUsageFinishedEvent(StepCompletedEvent):
    type: str = "tool_usage_finished"
    tool_name: str
    tool_args: dict[str, Any]
    call_id: str
    output: str
    from_cache: bool = False
    is_draft: bool = False
    """The output is an answer that a guardrail or hook may yet change, so chunks and clients don't get it."""


class ToolUsageErrorEvent(StepFailedEvent):
    type: str = "tool_usage_error"
    tool_name: str
    tool_args: dict[str, Any]
    call_id: str


class HumanFeedbackRequestedEvent(StepStartedEvent):
    type: str = "human_feedback_requested"
    request: Any
    message: str


class HumanFeedbackReceivedEvent(StepCompletedEvent):
    type: str = "human_feedback_received"
    request: Any
    feedback: Any


class RunPausedEvent(BaseEvent):
    """The run has stopped and let go of its claim, so it can be resumed from here on."""

    type: str = "run_paused"
    requests: list[Any]
