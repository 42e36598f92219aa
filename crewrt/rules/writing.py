"""Run one operation at a time on a repository, against its present state."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from crewrt.knowledge.waiting import SharedLock
from crewrt.logs import standard_logger
from crewrt.rules.branches import Branch, State, Survey
from crewrt.rules.errors import RepositoryError
from crewrt.rules.git import to_the_end
from crewrt.rules.locks import locked
from crewrt.rules.merging import parents_for
from crewrt.rules.refs import BranchMoved, Refs, pending_note
from crewrt.rules.repository import Edits, Repository, message_with
from crewrt.threads import in_thread

ATTEMPTS = 10


@dataclass(frozen=True, slots=True)
class Turn:
    """An operation's hold on the repository."""

    repository: Repository
    refs: Refs
    survey: Survey
    state: State
    main: str

    async def note(self, branch: Branch, subject: str, /, **record: Any) -> str:
        """Add a commit that changes no file."""
        commit = await self.repository.commit([branch.tip], branch.tip, {}, message_with(subject, **record))
        await self.refs.move(branch.name, branch.tip, commit)
        return commit

    async def join(
        self, name: str, branches: Sequence[Branch], onto: str, edits: Edits, subject: str, **record: Any
    ) -> None:
        """Continue all the branches under one name. The commit says which it replaces, so they can go later."""
        replaced = {branch.name: branch.tip for branch in branches}
        old = replaced.pop(name, None)
        message = message_with(subject, **record, **({"replaces": replaced} if replaced else {}))
        await self.refs.move(name, old, await self.repository.commit(parents_for(branches, onto), onto, edits, message))
        await self.refs.tidy(replaced)


class Writer:
    def __init__(self, repository: Repository, survey: Survey) -> None:
        self.repository, self.survey = repository, survey
        self._queue = SharedLock()

    async def run[T](self, operation: Callable[[Turn], Awaitable[T]]) -> T:
        """The lock orders our own writers. Plain git knows nothing of it, so a lost race starts the operation anew."""
        async with self._queue, locked(self.repository.own_dir) as lock:
            refs = Refs(self.repository, lock)
            await to_the_end(refs.settle())
            for _ in range(ATTEMPTS - 1):
                try:
                    return await operation(await self._begin(refs))
                except BranchMoved:
                    continue
            return await operation(await self._begin(refs))

    async def _begin(self, refs: Refs) -> Turn:
        state = await self.survey.state(is_locked=True)
        if state.main is None:
            root = await self.repository.commit([], None, {}, "Start the rules\n")
            await refs.move(self.repository.main, None, root)
            return await self._begin(refs)
        await refs.tidy(state.spent)
        return Turn(self.repository, refs, self.survey, state, state.main)

    async def recover(self) -> None:
        """Reads finish a killed writer's work too, but don't depend on it."""
        if not await in_thread(pending_note(self.repository).exists):
            return
        try:
            async with locked(self.repository.own_dir) as lock:
                await to_the_end(Refs(self.repository, lock).settle())
        except (RepositoryError, OSError) as error:
            standard_logger.warning("%s", error)
