from .changes import Change as Change
from .errors import (
    GitError as GitError,
    InvalidPathError as InvalidPathError,
    MergeConflictError as MergeConflictError,
    NotApprovedError as NotApprovedError,
    RepositoryError as RepositoryError,
    RequestError as RequestError,
    RuleExistsError as RuleExistsError,
    RuleFormatError as RuleFormatError,
    RuleNotFoundError as RuleNotFoundError,
    RulesError as RulesError,
    UncommittedWorkError as UncommittedWorkError,
)
from .models import (
    PullRequest as PullRequest,
    Revision as Revision,
    Rule as Rule,
    RuleMetadata as RuleMetadata,
    RuleStatus as RuleStatus,
)
from .workflow import RulesWorkflow as RulesWorkflow
