"""Work out a tool's name, description and arguments from a function or a JSON Schema."""

import inspect
import re
import unicodedata
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from hashlib import sha256
from inspect import Parameter
from operator import or_
from types import SimpleNamespace
from typing import Annotated, Any, Literal, get_args, get_type_hints
from weakref import WeakKeyDictionary

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo

from crewrt.agents.context import ToolContext
from crewrt.errors import ConfigurationError
from crewrt.introspection import annotations_of, signature
from crewrt.threads import call_user


@dataclass(frozen=True, slots=True)
class Signature:
    description: str
    arguments: type[BaseModel]


_signatures: WeakKeyDictionary[Any, dict[bool, Signature]] = WeakKeyDictionary()


def signature_of(function: Callable[..., Any], descriptions: Mapping[str, str] | None = None) -> Signature:
    """Built once for each function, since agents are often made anew for each request."""
    underlying = getattr(function, "__func__", function)
    if descriptions or not inspect.isfunction(underlying):
        return _inspect(function, descriptions or {})
    known, is_bound = _signatures.setdefault(underlying, {}), underlying is not function
    if is_bound not in known:
        known[is_bound] = _inspect(function, {})
    return known[is_bound]


async def call_with_leading(function: Callable[..., Any], *args: Any) -> Any:
    """Call user code with as many of the arguments as it takes."""
    with suppress(ValueError):  # some built-ins have no signature
        kinds = [parameter.kind for parameter in signature(function).parameters.values()]
        if Parameter.VAR_POSITIONAL not in kinds:
            args = args[: sum(kind <= Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)]
    return await call_user(function, *args)


def context_parameter(function: Callable[..., Any]) -> str | None:
    """The parameter that is typed `ToolContext`, if there is one."""
    annotations = annotations_of(_annotated(function))
    return next((name for name, hint in annotations.items() if name != "return" and _is_context(hint)), None)


def _is_context(hint: Any) -> bool:
    if isinstance(hint, str | ForwardRef):
        return re.search(r"\bToolContext\b", str(hint)) is not None
    return hint is ToolContext or any(
        _is_context(part) for part in get_args(hint) if isinstance(part, type | ForwardRef)
    )


def _annotated(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function if inspect.isroutine(function) else function.__call__


def _inspect(function: Callable[..., Any], descriptions: Mapping[str, str]) -> Signature:
    source = _annotated(function)
    description, documented = _read_docstring(
        inspect.getdoc(source if source.__name__ != "__call__" else function) or ""
    )
    # What a partial has fixed, and the context, are not the model's to choose.
    hidden = {context_parameter(function), *(function.keywords if isinstance(function, partial) else ())}
    parameters = [p for p in signature(function).parameters.values() if p.name not in hidden]
    try:
        hints = _hints(source, {p.name for p in parameters})
        fields = {
            p.name: _field(hints.get(p.name, Any), p.default, descriptions.get(p.name) or documented.get(p.name))
            for p in parameters
            if p.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        }
        takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in parameters) and not fields
        model = _model(source.__name__, fields, "allow" if takes_any else "forbid")
    except (NameError, PydanticUserError) as error:
        raise ConfigurationError(
            f"The parameters of the tool {source.__name__!r} can't be described to a model. Use plain types or "
            f"pydantic models that are defined at module level. {str(error).splitlines()[0]}"
        ) from None
    if inspect.isasyncgenfunction(source):
        raise ConfigurationError(f"The tool {source.__name__!r} yields, but a tool has one result. Return it instead.")
    if any(p.kind is Parameter.POSITIONAL_ONLY for p in parameters):
        raise ConfigurationError(
            f"The tool {source.__name__!r} is called by keyword. Remove the / from its parameters."
        )
    return Signature(description, model)


def _hints(source: Callable[..., Any], names: Set[str]) -> dict[str, Any]:
    """Raises NameError for a type that these parameters need. Those of the result and the context may be unknown."""
    hints = get_type_hints(source, include_extras=True, format=Format.FORWARDREF)
    needed = SimpleNamespace(__annotations__={name: hint for name, hint in hints.items() if name in names})
    return get_type_hints(needed, include_extras=True)


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    if "\n" in text:
        from docstring_parser import ParseError, parse

        with suppress(ParseError):
            if (parsed := parse(text)).params:
                notes = [
                    f"{meta.args[0].capitalize()}: {meta.description}"
                    for meta in parsed.meta
                    if meta not in parsed.params
                ]
                description = "\n".join([(parsed.description or "").strip(), *notes]).strip()
                return description, {p.arg_name: p.description for p in parsed.params if p.description}
    return text.strip(), {}


def _field(hint: Any, default: Any, description: str | None) -> tuple[Any, Any]:
    description = description or next(
        (note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)), None
    )
    if description and not (isinstance(default, FieldInfo) and default.description):
        hint = Annotated[hint, Field(description=description)]
    return hint, ... if default is Parameter.empty else default


def _model(name: str, fields: dict[str, tuple[Any, Any]], extra: Literal["allow", "forbid"]) -> type[BaseModel]:
    """A parameter whose name pydantic keeps for itself, such as `json` or `_id`, lives on as an alias."""
    safe: dict[str, Any] = {}
    for key, (hint, default) in fields.items():
        if key.startswith(("_", "model_")) or hasattr(BaseModel, key) or not key.isidentifier():
            safe[f"{ALIASED}{len(safe)}"] = Annotated[hint, Field(alias=key)], default
        else:
            safe[key] = hint, default
    return create_model(name, __config__=ConfigDict(extra=extra), **safe)


ALIASED = "aliased__"
_JSON_TYPES = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "array": list,
    "object": dict,
    "null": type(None),
}
_RANGE = {"minimum": "ge", "maximum": "le", "exclusiveMinimum": "gt", "exclusiveMaximum": "lt"}
_BOUNDS = {
    "integer": _RANGE,
    "number": _RANGE,
    "string": {"minLength": "min_length", "maxLength": "max_length"},
    "array": {"minItems": "min_length", "maxItems": "max_length"},
}


def as_json_schema(given: Mapping[str, Any]) -> dict[str, Any]:
    """Take a JSON Schema, or the short form `{name: {"type": ..., "required": True}}`."""
    named = given.get("properties")
    if given.get("type") == "object" or (
        isinstance(named, Mapping) and all(isinstance(s, Mapping) for s in named.values())
    ):
        return {"properties": {}, **given, "type": "object"}
    if not all(isinstance(spec, Mapping) for spec in given.values()):
        raise ConfigurationError("args_schema takes a pydantic model, a JSON Schema, or {name: {'type': ...}}.")
    properties = {
        name: {key: value for key, value in spec.items() if key != "required"} for name, spec in given.items()
    }
    return {"type": "object", "properties": properties, "required": [n for n, s in given.items() if s.get("required")]}


def model_for(name: str, schema: Mapping[str, Any]) -> type[BaseModel]:
    """Checks the names, types, bounds and choices of the top-level arguments."""
    fields = {}
    for key, spec in schema["properties"].items():
        hint = _hint_for(spec)
        fields[key] = (hint, ...) if key in schema.get("required", ()) else (hint | None, None)
    return _model(name, fields, "allow" if schema.get("additionalProperties", not fields) else "forbid")


def _hint_for(spec: Mapping[str, Any]) -> Any:
    if "enum" in spec:
        return Literal[tuple(spec["enum"])]
    if isinstance(kinds := spec.get("type"), list) and kinds:
        return reduce(or_, (_hint_for({**spec, "type": kind}) for kind in kinds))
    kind = str(kinds)
    hint = _JSON_TYPES.get(kind, Any)
    bounds = {ours: spec[key] for key, ours in _BOUNDS.get(kind, {}).items() if type(spec.get(key)) in (int, float)}
    # pydantic takes only whole bounds for an integer or a length.
    if kind != "number":
        bounds = {name: int(bound) for name, bound in bounds.items() if bound % 1 == 0 and abs(bound) < 2**63}
    return Annotated[hint, Field(**bounds)] if bounds else hint


def legal_name(name: str) -> str:
    """A name that all providers accept: `Search the Web!` becomes `search_the_web`."""
    folded = unicodedata.normalize("NFKD", name)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", folded.encode("ascii", "ignore").decode())
    legal = re.sub(r"[^a-z0-9]+", "_", re.sub(r"['\"]", "", words.lower())).strip("_")
    lost_letters = any(char.isalnum() and not char.isascii() for char in folded)
    if lost_letters or not legal or len(legal) + legal[0].isdigit() > 64:
        legal = f"{legal[:54] or 'tool'}_{sha256(name.encode()).hexdigest()[:8]}"
    return f"_{legal}" if legal[0].isdigit() else legal


class ToolName(str):
    """A legal name that equals every name that becomes it, so that a guard may spell it as it was declared."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(self) in (str(other), legal_name(other))

    def __ne__(self, other: object) -> bool:
        return not self == other
