"""Read a CrewAI or LangChain tool by its shape, without importing either package."""

from inspect import iscoroutinefunction
from typing import Any

from pydantic import BaseModel

from crewrt.agents.signatures import signature_of


def foreign_fields(given: Any) -> dict[str, Any] | None:
    """The fields of a `StructuredTool` that stands for `given`, or None if it is not shaped like a tool."""
    if not (isinstance(getattr(given, "name", None), str) and hasattr(given, "description")):
        return None
    fields = {"name": given.name, "description": str(given.description or "")}
    if hasattr(given, "invoke") or hasattr(given, "ainvoke"):
        return {**fields, **_langchain(given)}
    if hasattr(given, "_run") or hasattr(given, "run"):
        return {**fields, **_crewai(given)}
    return None


def _langchain(given: Any) -> dict[str, Any]:
    # Its own `ainvoke` would run sync code in the app's default thread pool, so it is used only for async tools.
    is_async = getattr(given, "coroutine", None) or not hasattr(given, "invoke") or _overrides(given, "_arun")

    def call(**arguments: Any) -> Any:
        return given.invoke(arguments)

    async def acall(**arguments: Any) -> Any:
        return await given.ainvoke(arguments)

    declared = getattr(given, "args_schema", None)
    if declared is None and isinstance(properties := getattr(given, "args", None), dict):
        required = [name for name, spec in properties.items() if "default" not in spec]
        schema = {"type": "object", "properties": properties, "required": required}
    else:  # `tool_call_schema` leaves out what the framework injects
        schema = _json_schema(getattr(given, "tool_call_schema", None) or declared)
    return {
        "func": acall if is_async else call,
        "args_schema": schema,
        "result_as_answer": bool(getattr(given, "return_direct", False)),
    }


def _crewai(given: Any) -> dict[str, Any]:
    function = getattr(given, "func", None) or getattr(given, "_run", None) or given.run
    if not iscoroutinefunction(function) and not hasattr(given, "func") and _overrides(given, "_arun"):
        function = given._arun
    declared = getattr(given, "args_schema", None)
    if declared is None:
        declared = signature_of(function).arguments
    elif not (isinstance(declared, type) and issubclass(declared, BaseModel)):
        declared = _json_schema(declared)
    was_set = getattr(given, "model_fields_set", ())  # its default, which caches everything, is no choice of the user's
    return {
        "func": function,
        "args_schema": declared,
        "description": str(given.description or "").rpartition("Tool Description: ")[2],
        "result_as_answer": bool(getattr(given, "result_as_answer", False)),
        "max_usage_count": getattr(given, "max_usage_count", None),
        "cache_function": given.cache_function if "cache_function" in was_set else None,
    }


def _overrides(given: Any, method: str) -> bool:
    """Whether the tool's own class has it, and not just the framework's base."""
    owner = next((cls for cls in type(given).__mro__ if method in vars(cls)), None)
    return owner is not None and owner.__name__ not in ("BaseTool", "Tool", "StructuredTool")


def _json_schema(declared: Any) -> dict[str, Any]:
    if declared is None:
        return {"type": "object", "additionalProperties": True}
    if isinstance(declared, dict):
        return declared
    describe = getattr(declared, "model_json_schema", None) or declared.schema  # the latter is pydantic 1
    return describe()  # type: ignore[no-any-return]
