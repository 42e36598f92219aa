"""Take a finished call's result through its after-hooks, so that one which asks a person does not repeat the call."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from crewrt.runtime.step import Pause, Step


def held_by(step: Step[Any]) -> Any:
    """What an earlier attempt left for the after-hooks. Nothing that comes before those is to be done again."""
    earlier = step.run.journal.latest.get(step.path)
    return earlier and earlier.get("held")


async def reviewed[T, Hook](
    step: Step[T], call: Callable[[], Awaitable[T]], hooks: Sequence[Hook], consult: Callable[[Hook, T], Awaitable[T]]
) -> T:
    """A pause saves the result as the earlier hooks left it, and a resume goes on with the hook that asked."""
    if held := held_by(step):
        result, passed, step.child_keys = step.load_result(held), held["passed"], dict(held["child_keys"])
    else:
        result, passed = await call(), 0
    for index, hook in enumerate(hooks[passed:], passed):
        if step.guest_paused:  # user code has swallowed the pause
            raise Pause
        given, so_far = result, {**step.dump_effects(), "passed": index, "child_keys": dict(step.child_keys or {})}
        try:
            result = await consult(hook, given)
        finally:
            if step.guest_paused:
                step.held = {**so_far, "value": step.dump_value(given)}
    return result
