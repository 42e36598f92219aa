"""Which memories a piece of work may use, and how long each of them lasts."""

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from crewrt.errors import ConfigurationError
from crewrt.knowledge.waiting import Write
from crewrt.memory.memory import Memory, MemoryScope
from crewrt.runtime.journal import Journal
from crewrt.runtime.scope import Scope, active_scope

if TYPE_CHECKING:
    from crewrt.agents.fields import Worker
    from crewrt.agents.loop import AgentRun

SAVE_KIND = "memory"

_kept: "WeakKeyDictionary[Worker, Memory]" = WeakKeyDictionary()
"""What `memory=True` holds for named scopes. It is no part of the definition, and goes when that does."""
_by_kickoff: dict[Scope, RunMemory] = {}
_saves: WeakKeyDictionary[Journal, dict[tuple[str, ...], dict[str, None]]] = WeakKeyDictionary()


class RunMemory:
    """The memory of one kickoff that named no scope. It is an index of the saves in the journal, so it resumes too."""

    def __init__(self, kickoff: Scope) -> None:
        self.path, self.journal = kickoff.path, kickoff.run.journal
        self.finished: list[str] = []
        self._memories: dict[str, tuple[Memory, set[str]]] = {}

    def saves(self, owner: str) -> dict[str, None]:
        """The paths of the steps that have saved to it, or tried to."""
        if (by_owner := _saves.get(self.journal)) is None:
            by_owner = _saves[self.journal] = {}
            for path, record in self.journal.latest.items():
                if record.get("kind") == SAVE_KIND and record["op"] == "done":
                    by_owner.setdefault(tuple(record["value"].get("for", ())), {})[path] = None
        return by_owner.setdefault((self.path, owner), {})

    def view(self, work: "AgentRun", owner: str, embedder: Any) -> tuple[Memory, list[Write[Any]]]:
        if owner not in self._memories:
            self._memories[owner] = Memory(embedder=embedder), set()
        memory, indexed = self._memories[owner]
        # A fork also holds saves from work that it has not come to yet, and may do differently.
        reached = (*self.finished, *([f"{work.path}/tool:"] if work.turns else ()))
        saved = dict.fromkeys(
            record["value"]["content"]
            for path in self.saves(owner)
            if (record := self.journal.latest.get(path))
            and record["op"] == "done"
            and record["value"].get("for") == [self.path, owner]
            and (path not in self.journal.inherited or path.startswith(reached))
        )
        writes: list[Write[Any]] = [memory.remember(content) for content in saved if content not in indexed]
        if undone := indexed - saved.keys():
            writes.append(memory.forget(*undone))
        self._memories[owner] = memory, set(saved)
        return memory, writes


class Memories:
    def __init__(self, work: "AgentRun", owners: "list[Worker]") -> None:
        """`owners` have memory, and come outermost first. `memory=True` inside another's memory means that one."""
        self.work, self.scope = work, work.cast.options.get("memory_scope")
        self.owners = [owner for place, owner in enumerate(owners) if place == 0 or owner.memory is not True]
        is_for_run = self.scope is None and self.owners and self.owners[0].memory is True
        self._for_run: Any = self.owners[0] if is_for_run else None

    async def readable(self) -> list[MemoryScope]:
        if self._for_run is None:
            return self._lasting()
        memory, writes = self._of_run().view(self.work, self._owner_name(), self._embedder(self._for_run))
        for write in writes:
            await write
        return [memory, *self._lasting()]

    async def save(self, content: str) -> dict[str, Any]:
        """Return what the journal must keep."""
        for memory in self._lasting():
            await memory.remember(content, metadata={"agent": self.work.role})
        if not (self._for_run and (step := active_scope.get())):
            return {}
        self._of_run().saves(self._owner_name())[step.path] = None
        return {"content": content, "for": [self._of_run().path, self._owner_name()]}

    def mark_finished(self) -> None:
        if self._for_run and self.work.run.journal.inherited:
            self._of_run().finished.append(f"{self.work.path}/")

    def _lasting(self) -> list[MemoryScope]:
        memories = dict.fromkeys(self._held_by(owner) for owner in self.owners if owner is not self._for_run)
        return [memory if self.scope is None else memory.scope(self.scope) for memory in memories]

    def _held_by(self, owner: "Worker") -> MemoryScope:
        if isinstance(owner.memory, MemoryScope):
            return owner.memory
        return _kept.get(owner) or _kept.setdefault(owner, Memory(embedder=self._embedder(owner)))

    def _embedder(self, owner: "Worker") -> Any:
        return owner.embedder or getattr(self.work.cast.crew, "embedder", None)

    def _owner_name(self) -> str:
        return f"{self._for_run.run_kind} {self._for_run.run_name}"

    def _of_run(self) -> RunMemory:
        """A kickoff inside a flow or a tool may be for another user than the next, so each has its own."""
        kickoff = next(
            scope
            for scope in self.work.lineage()
            if "/" not in scope.path or scope.path.rpartition("/")[2].startswith("inner.")
        )
        if kickoff not in _by_kickoff:
            _by_kickoff[kickoff] = RunMemory(kickoff)
            kickoff.run.task.add_done_callback(lambda _: _by_kickoff.pop(kickoff))
        return _by_kickoff[kickoff]


def reset(owner: "Worker", members: "list[Worker]", what: str, scope: Any) -> Write[Any]:
    kinds = ("all", "memory", "knowledge", "agent_knowledge")
    what = "memory" if what in ("short", "long", "entity", "external") else what
    if what not in kinds or (scope is not None and what not in kinds[:2]):
        raise ConfigurationError(f"reset_memories takes one of {', '.join(kinds)}, and a scope only for memory.")
    targets: list[Any] = []
    for each in [owner, *members]:
        memory = _kept.get(each) if each.memory is True else each.memory
        if memory and what in kinds[:2]:
            targets.append(memory if scope is None else memory.scope(scope))
        is_agent = getattr(each, "run_kind", "") == "agent"
        if scope is None and (what in ("all", "knowledge") or (what == "agent_knowledge" and is_agent)):
            targets += each.knowledge_for(None if each is owner else owner)
    return Write(*(part for target in targets for part in target.reset().parts))
