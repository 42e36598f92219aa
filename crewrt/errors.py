"""Every exception that crewrt raises on purpose."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crewrt.runtime.answers import HumanRequest
    from crewrt.runtime.journal import Journal


class CrewrtError(Exception):
    """The base of all crewrt errors."""

    tasks_output: Sequence[Any] = ()
    """When it ends a crew's run, the outputs of the tasks that had finished."""


class ConfigurationError(CrewrtError, ValueError):
    """A definition or a call to it is not usable as written."""


class MissingInputError(ConfigurationError):
    """A `{placeholder}` has no value among the inputs."""

    def __init__(self, message: str, *, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = list(names)


class LLMError(CrewrtError):
    """A model call failed."""

    def __init__(
        self, message: str, *, status: int | None = None, retryable: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after


class LLMConfigurationError(LLMError, ConfigurationError):
    """No model is set, its prefix is unknown, or its key is missing."""


class LLMAuthenticationError(LLMError):
    """The provider refused the key."""


class LLMRateLimitError(LLMError):
    """The provider is throttling requests, or the account has no credit."""


class LLMConnectionError(LLMError):
    """The endpoint could not be reached, went silent, or cut its reply off."""


class ContextWindowError(LLMError):
    """The request is longer than the model accepts."""


class LLMRefusalError(LLMError):
    """The model declined to answer."""


class LLMCallBlockedError(LLMError):
    """A hook refused the call or its reply."""


class NoAnswerError(CrewrtError):
    """The agent reached a limit with no answer to give. `messages` holds its work so far."""

    def __init__(self, message: str, *, messages: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.messages = list(messages)


class OutputValidationError(CrewrtError):
    """The answer never matched the requested structure. `raw` holds the last attempt."""

    def __init__(self, message: str, *, raw: str = "") -> None:
        super().__init__(message)
        self.raw = raw


class GuardrailError(OutputValidationError):
    """A guardrail rejected each answer. `raw` holds the last one."""


class BatchError(CrewrtError):
    """Some runs of a batch failed. `results` holds each run's output or exception, in order."""

    def __init__(self, message: str, *, results: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.results = results


class ExecutionTimeoutError(CrewrtError, TimeoutError):
    """An agent passed its `max_execution_time`."""


class FlowLimitError(CrewrtError, RecursionError):
    """A flow method was triggered more often than `max_method_calls` allows."""


class StateConflictError(CrewrtError):
    """Two flow methods that overlapped wrote the same value."""


class RunCancelledError(CrewrtError):
    """The run was cancelled by someone other than the caller who awaits it."""


class FatalError(CrewrtError):
    """Ends the run even when raised inside a tool, whose other exceptions go back to the model."""


class FatalToolError(FatalError):
    """Raise this in a tool to end the run."""


class BudgetExceededError(FatalError):
    """The run has used up its budget."""


class NestingLimitError(FatalError):
    """Runs were started inside runs, too many levels deep."""


class HookError(FatalError):
    """A hook raised an exception, so the call that it guards did not go through."""


class HookAborted(CrewrtError):
    """Raise this in a hook to refuse the call with a reason."""


class CheckpointError(FatalError):
    """A run could not be saved or loaded."""


class StoreUnavailableError(CheckpointError):
    """The database can't be reached for now."""


class SchedulerUnavailableError(CrewrtError):
    """Temporal can't be reached for now."""


class RunNotFoundError(CheckpointError, LookupError):
    """The store holds no run with that id."""


class RunConflictError(CheckpointError):
    """Someone else holds the run, or has already done what was asked."""


class RunExistsError(RunConflictError):
    """A new run was given an id that is taken."""


class ResumeMismatchError(CheckpointError):
    """The code gives the step at `path` another input than the one recorded."""

    def __init__(self, message: str, *, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class AnswerError(FatalError, ValueError):
    """An answer names no open request, or is of the wrong kind for its request."""


class HumanFeedbackPending(CrewrtError):
    """The run is paused until `requests` are answered.

    An input provider raises it, with optional `callback_info`, to say that it has passed a request on.
    """

    def __init__(
        self,
        message: str = "Waiting for a person.",
        *,
        run_id: str = "",
        requests: "Sequence[HumanRequest]" = (),
        context: Any = None,
        callback_info: dict[str, Any] | None = None,
        journal: "Journal | None" = None,
    ) -> None:
        super().__init__(message)
        self.run_id = run_id
        self.requests = list(requests)
        self.context = context
        """From a flow, the `PendingFeedbackContext` of the first request."""
        passed_on = (request.callback_info for request in requests if request.callback_info)
        self.callback_info = callback_info or next(passed_on, {})
        self.journal = journal
