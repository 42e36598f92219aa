"""Read a structured answer back from its own JSON, after a guardrail or callback has edited that."""

from collections import Counter
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import from_json, to_json

from crewrt.errors import ResumeMismatchError
from crewrt.runtime.codec import find_class


def revised[M: BaseModel](old: M, edited: Any) -> M:
    """It is validated anew. A field that is not edited keeps its value if its JSON would not bring that back.

    That is so for a secret, an excluded field, and one whose validator converts it.
    """
    kind, fields = type(old), type(old).model_fields
    if isinstance(old, RootModel) or not isinstance(edited, dict):
        return kind.model_validate_json(to_json(edited), by_name=True)
    keys = {name: field.serialization_alias or name for name, field in fields.items()}
    one_way = {key: name for name, key in keys.items() if key not in (name, fields[name].validation_alias)}
    hidden = {name: getattr(old, name) for name, field in fields.items() if field.exclude}

    def read(data: dict[str, Any]) -> M:
        given = hidden | {one_way.get(key, key): value for key, value in data.items()}
        return kind.model_validate_json(to_json(given, fallback=str), by_name=True)

    return _restored(old, read(from_json(to_json(old))), read(edited))  # type: ignore[no-any-return]


def rebuilt(class_name: str, data: Any) -> BaseModel | None:
    """None unless it comes back whole: the class may be gone, or the name be another's by now."""
    with suppress(ResumeMismatchError, ValueError):
        model: BaseModel = find_class(class_name).model_validate_json(to_json(data), by_name=True)
        if from_json(to_json(model)) == data:
            return model
    return None


def _restored(old: Any, unedited: Any, new: Any) -> Any:
    """`unedited` is what the JSON of `old` reads as."""
    if unedited == old:
        return new
    if unedited == new and not isinstance(new, BaseModel | dict):
        return old
    if type(old) is type(unedited) is type(new):
        if isinstance(new, BaseModel):
            parts = _restored(
                *({name: getattr(each, name) for name in type(new).model_fields} for each in (old, unedited, new))
            )
            return new.model_copy(update=parts)
        if isinstance(new, dict):
            shared = old.keys() & unedited.keys()
            return {
                key: _restored(old[key], unedited[key], item) if key in shared else item for key, item in new.items()
            }
        if isinstance(new, list) and len(old) == len(unedited):  # items may have moved, so they are found by value
            counts = Counter(looks := list(map(_look_of, unedited)))
            originals = {look: item for look, item in zip(looks, old, strict=True) if counts[look] == 1}
            return [originals.get(_look_of(item), item) for item in new]
    return new


def _look_of(item: Any) -> bytes:
    return to_json(item, fallback=repr)
