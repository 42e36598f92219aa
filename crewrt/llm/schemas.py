"""JSON Schemas from pydantic models, and the stricter forms that providers can enforce."""

import re
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import BaseModel
from pydantic.errors import PydanticUserError
from pydantic.json_schema import GenerateJsonSchema

from crewrt.errors import ConfigurationError
from crewrt.llm.messages import Schema


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # a title only repeats the field's name, and costs tokens


_schemas: WeakKeyDictionary[type[BaseModel], Schema] = WeakKeyDictionary()


def schema_of(model: type[BaseModel]) -> Schema:
    """Built once for each model."""
    if model not in _schemas:
        _schemas[model] = Schema(re.sub(r"[^A-Za-z0-9_-]", "_", model.__name__)[:64], "", _json_schema(model))
    return _schemas[model]


def _json_schema(model: type[BaseModel]) -> dict[str, Any]:
    try:
        schema = model.model_json_schema(schema_generator=_WithoutTitles)
    except PydanticUserError as error:
        raise ConfigurationError(
            f"{model.__name__} has a type that JSON can't express. Use plain types or pydantic models. {error.message}"
        ) from None
    if reference := schema.pop("$ref", None):  # a recursive model
        schema = {**schema["$defs"][reference.rpartition("/")[2]], **schema}
    schema.pop("title", None)
    return schema


class _Inexpressible(Exception):
    pass


def closed_schema(schema: dict[str, Any], *, all_required: bool, as_text: frozenset[str]) -> dict[str, Any] | None:
    """The schema with every object closed, or None if that would change its meaning.

    Keywords in `as_text` move to the description. Answers are validated against the original either way.
    """

    def close(node: Any) -> Any:
        if not isinstance(node, dict) or not node.keys() & _TYPING or node.keys() & _UNSUPPORTED:
            raise _Inexpressible
        if "$ref" in node:
            return {"$ref": node["$ref"]}
        if len(node.get("allOf", ())) == 1:
            return close(node["allOf"][0])
        closed = {key: value for key, value in node.items() if key not in _DROPPED and key not in as_text}
        if notes := [f"{key}: {node[key]!r}" for key in sorted(as_text & node.keys())]:
            closed["description"] = f"{node.get('description', '')} ({', '.join(notes)})".strip()
        if options := node.get("anyOf") or node.get("oneOf"):
            closed["anyOf"] = [close(option) for option in options]
        if node.get("type") == "array":
            closed["items"] = close(node.get("items"))
        if node.get("type") == "object":
            if node.get("additionalProperties") or "properties" not in node:
                raise _Inexpressible
            closed["additionalProperties"] = False
            closed["required"] = list(node["properties"]) if all_required else node.get("required", [])
        for group in node.keys() & {"properties", "$defs"}:
            closed[group] = {name: close(child) for name, child in node[group].items()}
        return closed

    try:
        return close(schema) if schema.get("type") == "object" else None
    except _Inexpressible:
        return None


_TYPING = {"type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
_UNSUPPORTED = {"prefixItems", "patternProperties", "propertyNames", "not", "if"}
_DROPPED = {"oneOf", "discriminator", "examples"}
