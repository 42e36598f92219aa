"""Read a structured answer back from its own JSON, after a guardrail or callback has edited that."""

from typing import Any, TypeVar

from pydantic import BaseModel, RootModel
from pydantic_core import from_json, to_json

M = TypeVar("M", bound=BaseModel)


def revised(old: M, edited: Any) -> M:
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
            return [old[unedited.index(item)] if unedited.count(item) == 1 else item for item in new]
    return new
