"""What can go wrong with rules."""

from collections.abc import Iterable

from crewrt.errors import CrewrtError


class RulesError(CrewrtError):
    """The base of the errors in `crewrt.rules`."""


class RepositoryError(RulesError):
    """The folder is no repository of rules, or is in use."""


class GitError(RepositoryError):
    """A git command failed."""


class InvalidPathError(RulesError, ValueError):
    """A rule can't have this path."""


class RuleFormatError(RulesError, ValueError):
    """A file or its metadata can't be read as a rule."""


class RuleNotFoundError(RulesError, LookupError):
    """No rule, or no branch, has this name."""


class RuleExistsError(RulesError):
    """The path is taken."""


class RequestError(RulesError):
    """A request is unknown, closed, or can't be made or reviewed like this."""


class NotApprovedError(RequestError):
    """A named reviewer has not approved the request as it is now."""


class _AboutPaths(RulesError):
    def __init__(self, message: str, paths: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.paths = sorted(paths)


class MergeConflictError(_AboutPaths):
    """Two changes to `paths` don't fit together. Nothing was changed."""


class UncommittedWorkError(_AboutPaths):
    """A work tree has uncommitted work at `paths`, in the way of a change. Nothing was changed."""
