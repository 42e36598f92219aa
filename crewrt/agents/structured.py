"""Find the JSON in a model's answer and validate it."""

import json
import re
from collections.abc import Iterator
from itertools import chain

from pydantic import BaseModel, ValidationError

from crewrt.definition import list_problems
from crewrt.errors import OutputValidationError

MOST_CANDIDATES = 200

_OPENING = re.compile(r'\{\s*["}]|\[\s*[\[\]{"\d\-tfn]')
_KEY = re.compile(r'"([^"\\]{1,200})"\s*:')
_AFTER_KEY = re.compile(r'"\s*:\s*$')
_SKETCH = re.compile(r"<|\.\.\.|(?:str|string|text|int|integer|float|number|bool|boolean|list|array|dict|object)\b")
"""Where JSON has this in place of a value or key, as in `{"age": int}`, it describes a format and is no answer."""
_decoder = json.JSONDecoder()


def parse_answer[M: BaseModel](text: str, model: type[M]) -> M:
    """Try the whole text, then each JSON value in it, the last one first: a model restates before it answers.

    So one that is valid does not count if a later one, with mostly its keys, is not.
    """
    problem = "It holds no complete JSON value"
    longest, blank = 0, None
    failed: list[set[str]] = []
    for is_whole, candidate in chain([(True, text)], ((False, part) for part in _values_in(text))):
        try:
            answer = model.model_validate_json(candidate)
        except ValidationError as error:
            if error.errors()[0]["type"] != "json_invalid" and len(candidate) > longest:
                problem, longest = list_problems(error), len(candidate)
            failed += [] if is_whole else [_keys_in(candidate)]
            continue
        if answer.model_fields_set or not model.model_fields:
            own = _keys_in(candidate) if failed else set()
            if any(len(keys & own) > max(len(keys), len(own) - 1) / 2 for keys in failed):
                raise OutputValidationError(problem if longest else "Its last JSON value is broken", raw=text)
            return answer
        if keys := _keys_in(candidate):
            problem, longest = f"It has none of the fields {', '.join(model.model_fields)}", len(candidate)
            failed.append(keys)
        else:
            blank = answer
    if blank is None or any(failed):  # `{}` counts only where nothing else could be meant
        raise OutputValidationError(problem, raw=text)
    return blank


def _keys_in(candidate: str) -> set[str]:
    return set(_KEY.findall(candidate))


def _is_part(text: str, broken_at: int, start: int) -> bool:
    """Whether it stands under a key of a broken object that has not closed."""
    is_after_key = broken_at < start and _AFTER_KEY.search(text, max(start - 40, 0), start)
    return bool(is_after_key) and text.count("{", broken_at, start) > text.count("}", broken_at, start)


def _values_in(whole: str) -> Iterator[str]:
    """Broken ones too, as far as they could be read."""
    text = whole.rpartition("</think>")[2] if whole.lstrip().startswith("<think>") else whole
    found: list[str] = []
    position, broken_at = 0, len(text)
    for _ in range(MOST_CANDIDATES + 1):
        if not (opening := _OPENING.search(text, position)):
            yield from reversed(found)
            return
        try:
            position = _decoder.raw_decode(text, opening.start())[1]
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or not text[error.pos :].strip():
                raise OutputValidationError("It holds no complete JSON value at its end", raw=whole) from None
            # Skip what was read: a part of a broken value must not pass as the whole answer.
            position, broken_at = max(error.pos, opening.start() + 1), min(broken_at, opening.start())
            if "delimiter" not in error.msg and _SKETCH.match(text, position):
                continue
        except RecursionError, ValueError:
            break
        if not _is_part(text, broken_at, opening.start()):
            found.append(text[opening.start() : position])
    # The end was not reached, so what was found may be only examples that came before the answer.
    raise OutputValidationError(
        f"It holds over {MOST_CANDIDATES} JSON values, or one that is too deep or too large to read", raw=whole
    )
