from .agents.agent import (
    Agent as Agent,
    BaseAgent as BaseAgent,
    LiteAgent as LiteAgent,
    LiteAgentOutput as LiteAgentOutput,
)
from .agents.cache import InMemoryToolCache as InMemoryToolCache
from .agents.context import ToolContext as ToolContext
from .agents.discussions import Discussion as Discussion
from .agents.guardrails import LLMGuardrail as LLMGuardrail
from .agents.handoffs import Escalation as Escalation, State as State
from .agents.output import AgentOutput as AgentOutput, AgentStep as AgentStep, ToolResult as ToolResult
from .agents.planning import PlanningConfig as PlanningConfig
from .agents.prompts import load_prompt_from as load_prompt_from
from .agents.sessions import Session as Session
from .agents.steering_tools import think as think
from .agents.tools import (
    BaseTool as BaseTool,
    StructuredTool as StructuredTool,
    ToolConfirmation as ToolConfirmation,
    tool as tool,
)
from .crews.conversion import Converter as Converter
from .crews.crew import Crew as Crew, Process as Process
from .crews.output import CrewOutput as CrewOutput, OutputFormat as OutputFormat, TaskOutput as TaskOutput
from .crews.task import ConditionalTask as ConditionalTask, Task as Task
from .errors import (
    CrewrtError as CrewrtError,
    FatalToolError as FatalToolError,
    HumanFeedbackPending as HumanFeedbackPending,
    LLMError as LLMError,
)
from .events.bus import BaseEventListener as BaseEventListener, event_bus as event_bus
from .files import File as File, ImageFile as ImageFile, PDFFile as PDFFile, TextFile as TextFile
from .flow import Flow as Flow
from .knowledge.knowledge import Knowledge as Knowledge, KnowledgeConfig as KnowledgeConfig
from .llm.budgets import Budget as Budget
from .llm.model import LLM as LLM, BaseLLM as BaseLLM
from .llm.rates import RateLimiter as RateLimiter
from .llm.registry import (
    register_llm_provider as register_llm_provider,
    unregister_llm_provider as unregister_llm_provider,
)
from .memory.memory import Memory as Memory, MemoryScope as MemoryScope
from .pricing import set_price as set_price
from .project import CrewBase as CrewBase, CrewProject as CrewProject
from .resources import aclose as aclose
from .runtime.answers import (
    Approve as Approve,
    Deny as Deny,
    HumanRequest as HumanRequest,
    Rerun as Rerun,
    Result as Result,
)
from .runtime.chunks import StreamChunk as StreamChunk
from .runtime.effects import step as step
from .runtime.questions import leave_pending as leave_pending
from .runtime.stream import (
    CrewStreamingOutput as CrewStreamingOutput,
    FlowStreamingOutput as FlowStreamingOutput,
    RunStream as RunStream,
)
from .security import Fingerprint as Fingerprint, SecurityConfig as SecurityConfig
from .state.config import CheckpointConfig as CheckpointConfig
from .state.graph import EventNode as EventNode, EventRecord as EventRecord
from .state.history import RuntimeState as RuntimeState
from .state.jsonl import JsonProvider as JsonProvider
from .state.postgres import PostgresProvider as PostgresProvider
from .state.sqlite import SqliteProvider as SqliteProvider
from .usage import UsageMetrics as UsageMetrics
