"""Fill `{name}` placeholders from a run's inputs."""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from crewrt.errors import ConfigurationError, MissingInputError

_PLACEHOLDER = re.compile(r"\{([^\W\d][\w-]*)\}")
names_in = _PLACEHOLDER.findall


def fill(template: str, inputs: Mapping[str, Any] | None) -> str:
    """One pass, so a value that holds `{other}` stays as it is. Other braces are left alone."""
    if not inputs or "{" not in template:
        return template
    try:
        return _PLACEHOLDER.sub(lambda found: str(inputs.get(found[1], found[0])), template)
    except RecursionError:
        raise ConfigurationError(
            f"An input of {template[:80]!r} is nested too deeply to write out. Flatten it."
        ) from None


def check_inputs(templates: Iterable[tuple[str, str]], inputs: Mapping[str, Any] | None) -> None:
    """Name every missing input at once. `templates` pairs an owner, for the message, with its text."""
    missing = {
        name: owner
        for owner, text in templates
        if "{" in text
        for name in names_in(text)
        if inputs is None or name not in inputs
    }
    if not missing:
        return
    needed = ", ".join(f"{name!r} ({owner})" for name, owner in missing.items())
    fix = f"kickoff(inputs={{{', '.join(f'{name!r}: ...' for name in missing)}}})"
    if inputs is None:  # CrewAI's only way to write a literal {word}
        warnings.warn(f"kickoff got no inputs, so {needed} will be sent as written. To fill in: {fix}.", stacklevel=2)
        return
    raise MissingInputError(
        f"Missing input {needed}: kickoff got only {list(inputs)}. Add it: {fix}.", names=[*missing]
    )
