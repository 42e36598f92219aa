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

    written = from_json(to_json(old))
    new, unedited = read(edited), read(written)
    lossy = [name for name in fields if getattr(unedited, name) != getattr(old, name)]
    kept = [name for name in lossy if written.get(keys[name]) == edited.get(keys[name], edited.get(name))]
    return new.model_copy(update={name: getattr(old, name) for name in kept})
