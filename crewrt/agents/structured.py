"""Find the JSON in a model's answer and validate it."""

import json
import re
from collections.abc import Iterator
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from crewrt.definition import list_problems
from crewrt.errors import OutputValidationError

M = TypeVar("M", bound=BaseModel)

MOST_CANDIDATES = 200

_OPENING = re.compile(r'\{\s*["}]|\[\s*[\[\]{"\d\-tfn]')
_decoder = json.JSONDecoder()


def parse_answer(text: str, model: type[M]) -> M:
    """Try the whole text, then each JSON value in it, the last one first: a model restates before it answers."""
    problem = "It holds no complete JSON value"
    longest = 0
    for candidate in _candidates(text):
        try:
            return model.model_validate_json(candidate)
        except ValidationError as error:
            if error.errors()[0]["type"] != "json_invalid" and len(candidate) > longest:
                problem, longest = list_problems(error), len(candidate)
    raise OutputValidationError(problem, raw=text)


def _candidates(whole: str) -> Iterator[str]:
    yield whole
    text = whole.rpartition("</think>")[2] if whole.lstrip().startswith("<think>") else whole
    found: list[str] = []
    position = 0
    for _ in range(MOST_CANDIDATES + 1):
        if not (opening := _OPENING.search(text, position)):
            yield from reversed(found)
            return
        try:
            position = _decoder.raw_decode(text, opening.start())[1]
        except json.JSONDecodeError as error:
            # Skip what was read: a part of a broken or cut-off value must not pass as the whole answer.
            position = max(error.pos, opening.start() + 1)
        except (RecursionError, ValueError):
            break
        else:
            found.append(text[opening.start() : position])
    # The end was not reached, so what was found may be only examples that came before the answer.
    raise OutputValidationError(
        f"It holds over {MOST_CANDIDATES} JSON values, or one that is too deep or too large to read", raw=whole
    )
