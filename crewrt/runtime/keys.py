"""Number the steps that user code starts, so that on resume each finds its own record, even if it comes out of turn."""

import asyncio
import os
from collections.abc import Mapping
from itertools import count, islice
from typing import Any

from crewrt.errors import ResumeMismatchError
from crewrt.runtime.scope import Scope
from crewrt.runtime.unclaimed import Unclaimed, reached_in
from crewrt.runtime.values import fingerprint_of

_OUTLINED = 100


def next_key(host: Scope, name: str, fingerprint: str | None, for_whom: str | None = None) -> str:
    """`for_whom` tells apart children of one input. Unlike the input it may change, as when a token is renewed."""
    taken = host.child_keys = host.child_keys or {}
    recorded = host.run.journal.children(host.path, name, fingerprint)
    key = _first_free(recorded.get(for_whom, []), taken)
    if key is None and recorded:
        key = _stand_in(host, taken, f"lent {name} {fingerprint}", recorded, for_whom)
    key = key or _new_key(host, taken, name, fingerprint)
    taken[key] = 0
    if host.unclaimed:
        host.unclaimed.claim(key)
    return key


def _first_free(keys: list[str], taken: Mapping[str, int]) -> str | None:
    while keys and keys[-1] in taken:
        keys.pop()
    return keys[-1] if keys else None


def _stand_in(
    host: Scope, taken: dict[str, int], mark: str, recorded: Mapping[str | None, list[str]], for_whom: str | None
) -> str | None:
    """Another's record, if it can only be this child's under a changed context."""
    if for_whom in recorded:
        key, is_unclear = None, mark in taken  # its own record has gone to one that came earlier
    else:
        free = filter(None, (_first_free(keys, taken) for keys in recorded.values()))
        key = min(free, key=lambda key: (len(key), key), default=None)
        is_unclear = key is not None and len(recorded) > 1 and host.own_task is not asyncio.current_task()
    if is_unclear:
        raise ResumeMismatchError(
            f"Run {host.run.run_id!r} can't be resumed: kickoffs in {host.path!r} have one input, and their "
            "prompts, context or session are not as before, so one could get another's result. Keep what changes, "
            "such as a token, in the outer run's context; or tell them apart with metadata=.",
            path=host.path,
        )
    if key is not None:
        taken[mark] = 0
    return key


def _new_key(host: Scope, taken: dict[str, int], name: str, fingerprint: str | None) -> str:
    """Where steps come in a fixed order it may be that of a record with another input, so that this is noticed."""
    journal = host.run.journal
    for number in count(taken.get(name, 0)):
        if (key := f"{name}:{number}") in taken:
            continue
        if (earlier := journal.latest.get(host.path_of(key))) is None:
            break
        if earlier.get("fingerprint") != fingerprint and earlier["path"] not in journal.superseded:
            began = earlier.get("began", earlier["at"])
            if not host.has_branches and began >= reached_in(host):
                break
            if earlier["path"] not in journal.inherited:  # a fork may change its inputs
                host.unclaimed = host.unclaimed or Unclaimed()
                host.unclaimed.add(key, began)
    taken[name] = number
    return key


def key_apart(host: Scope, fingerprint: str) -> str:
    """For a run of its own that user code starts."""
    taken, name = host.child_keys or {}, f"own.{fingerprint}"
    host.child_keys, taken[name] = taken, taken.get(name, -1) + 1
    return f"{name}:{taken[name]}"


def origin_at(host: Scope, key: str) -> str:
    """Names the starting of that run. It is the same when the host's code runs again on resume."""
    nonce = host.run.journal.header.setdefault("nonce", os.urandom(8).hex())  # run ids may be used again
    return fingerprint_of(nonce, host.call_id, key)


def for_whom(host: Scope, options: Mapping[str, Any], definition: Any) -> str:
    """A digest of what is not a kickoff's input, but may yet decide whose work it is."""
    llm, context, session = options.get("llm"), options.get("context"), options.get("session")
    parts = [
        definition,
        options.get("memory_scope"),
        [getattr(each, "id", None) for each in (session, getattr(session, "session", None))],
        llm if isinstance(llm, str) else getattr(llm, "model", None),
    ]
    if context is not None and context is not host.cast.options.get("context"):
        # As it first was, since tools that change it do not run again.
        seen = host.contexts = host.contexts or {}
        if id(context) not in seen:
            seen[id(context)] = context, fingerprint_of(outline_of(context, depth=3))
        parts.append(seen[id(context)][1])
    return fingerprint_of(host.path, outline_of(parts, depth=4))


def outline_of(value: Any, depth: int) -> Any:
    """The plain values near the top of any object. It costs little, however much the object leads to."""
    if value is None or isinstance(value, str | int | float):
        return value
    most = _OUTLINED if depth else 0
    if isinstance(value, list | tuple):
        return [outline_of(item, depth - 1) for item in value[:most]]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))[:most]
    if not isinstance(value, Mapping):
        names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
        if not (public := [name for name in names if not name.startswith("_")]):
            return type(value).__name__ if " at 0x" in (text := repr(value)) else text
        value = {name: getattr(value, name, None) for name in public}
    return {str(name): outline_of(item, depth - 1) for name, item in islice(value.items(), most)}
