"""Take a finished call's result through its after-hooks, so that one which asks a person does not repeat the call."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from crewrt.runtime.step import Pause, Step

T = TypeVar("T")
Hook = TypeVar("Hook")


async def reviewed(
    step: Step[T], call: Callable[[], Awaitable[T]], hooks: Sequence[Hook], consult: Callable[[Hook, T], Awaitable[T]]
) -> T:
    """A pause saves the result as the earlier hooks left it, and a resume goes on with the hook that asked."""
    earlier, charged = step.run.journal.latest.get(step.path), len(step.charges)
    if held := earlier and earlier.get("held"):
        result, passed = step.load_result(held), held["passed"]
        step.child_keys = {**(step.child_keys or {}), **held["child_keys"]}
    else:
        result, passed = await call(), 0
    for index, hook in enumerate(hooks[passed:], passed):
        if step.guest_paused:  # user code has swallowed the pause
            raise Pause
        charges, child_keys = step.charges[charged:], dict(step.child_keys or {})
        given = result
        try:
            result = await consult(hook, given)
        finally:
            if step.guest_paused:
                step.held = {**step.dump_result(given, charges), "passed": index, "child_keys": child_keys}
    return result
