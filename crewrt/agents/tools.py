"""Define tools: from a function, with `@tool`, or by subclassing `BaseTool`."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from inspect import isroutine
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypedDict, Unpack, overload

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from crewrt.agents.cache import check_caching
from crewrt.agents.context import ToolContext
from crewrt.agents.foreign import foreign_fields
from crewrt.agents.signatures import (
    ALIASED,
    ToolName,
    as_json_schema,
    context_parameter,
    legal_name,
    model_for,
    signature_of,
)
from crewrt.definition import Definition
from crewrt.errors import ConfigurationError
from crewrt.llm.messages import Schema
from crewrt.llm.schemas import schema_of
from crewrt.runtime.blocking import block_on
from crewrt.threads import call_user

if TYPE_CHECKING:
    from crewrt.typed import FunctionTool

    ArgumentsSchema = Any  # so that a subclass may narrow the field to its own model
else:
    ArgumentsSchema = type[BaseModel] | dict[str, Any] | None


class BaseTool(Definition):
    """Subclass it with a `name`, a `description` and a sync or async `_run`."""

    model_config = ConfigDict(validate_assignment=False)

    name: str = Field(min_length=1)
    description: str = ""
    args_schema: ArgumentsSchema = None
    """By default it comes from the function's type hints."""
    result_as_answer: bool = False
    max_usage_count: int | None = Field(default=None, ge=0)
    """Calls allowed in one run."""
    idempotent: bool = False
    """Running it twice does no harm, so a call that a crash cut off runs again unasked."""
    requires_approval: bool | Callable[..., Any] = False
    """Or a predicate, which takes either the arguments that it names or one dict of them all."""
    approval_message: str | None = None
    cache: Annotated[Any, AfterValidator(check_caching)] = None
    """True keeps its results for the length of a run, an `InMemoryToolCache` across runs, and False never."""
    cache_function: Callable[..., Any] | None = None
    """`function(arguments, result)` says whether to keep a result. Having one turns caching on."""

    fatal_errors: ClassVar[tuple[type[Exception], ...]] = ()
    """Exceptions that end the run instead of going back to the model."""
    delegates: ClassVar[bool] = False

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may keep counters or clients on itself; only our own fields change the schema.
        (Definition if name in BaseTool.model_fields else BaseModel).__setattr__(self, name, value)

    @cached_property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] | None = getattr(self, "_arun", None) or getattr(self, "_run", None)
        if function is None:
            raise ConfigurationError(f"The tool {self.name!r} has nothing to run. Give {type(self).__name__} a _run.")
        return function

    @cached_property
    def spec(self) -> Schema:
        """What the model sees."""
        given = self.args_schema
        parameters = as_json_schema(given) if isinstance(given, dict) else schema_of(self._arguments).parameters
        return Schema(legal_name(self.name), self.description, parameters)

    @cached_property
    def _hook_names(self) -> tuple[str, str]:
        return ToolName(self.spec.name), self.name

    @cached_property
    def _arguments(self) -> type[BaseModel]:
        if isinstance(self.args_schema, dict):
            return model_for(self.name, as_json_schema(self.args_schema))
        function = self.function
        return self.args_schema or signature_of(getattr(self, "_run", function)).arguments

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return {
            name: str(field.alias) for name, field in self._arguments.model_fields.items() if name.startswith(ALIASED)
        }

    @cached_property
    def context_parameter(self) -> str | None:
        return context_parameter(self.function)

    def validate_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords to call the function with. Raises `ValueError`, usually pydantic's."""
        validator = self._arguments.__pydantic_validator__
        try:
            model = validator.validate_python(arguments)
        except ValidationError as error:
            try:
                model = validator.validate_json(to_json(arguments))  # a strict model takes a date as text only thus
            except ValueError:
                raise error from None
        keywords: dict[str, Any] = model.__dict__
        if isinstance(self.args_schema, dict):  # the function's own defaults apply
            keywords = {name: value for name, value in keywords.items() if name in model.model_fields_set}
        if aliases := self._aliases:
            keywords = {aliases.get(name, name): value for name, value in keywords.items()}
        return {**keywords, **model.__pydantic_extra__} if model.__pydantic_extra__ else keywords

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like `arun`, but sync or async as its function is."""
        return self.function(**self._keywords_for(args, kwargs))

    async def arun(self, /, *args: Any, **arguments: Any) -> Any:
        """Call it yourself, with validated arguments and no approval, hooks or limits."""
        return await call_user(self.function, **self._keywords_for(args, arguments))

    def run(self, /, *args: Any, **arguments: Any) -> Any:
        return block_on(lambda: self.arun(*args, **arguments), "tool.arun")

    def _keywords_for(self, args: Iterable[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        keywords = self.validate_arguments(
            {**dict(zip(self.spec.parameters["properties"], args, strict=False)), **named}
        )
        if self.context_parameter:
            keywords[self.context_parameter] = ToolContext.get()
        return keywords

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        yield "name", self.name  # a subclass's fields may hold keys


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    param_descriptions: Mapping[str, str]
    args_schema: type[BaseModel] | dict[str, Any]
    result_as_answer: bool
    max_usage_count: int | None
    idempotent: bool
    requires_approval: bool | Callable[..., Any]
    approval_message: str
    cache: Any
    cache_function: Callable[..., Any]


class StructuredTool(BaseTool):
    """A tool around a function. Calling it calls the function."""

    func: Callable[..., Any]

    @classmethod
    def from_function(cls, func: Callable[..., Any], **options: Unpack[ToolOptions]) -> Self:
        fields: dict[str, Any] = dict(options)
        descriptions = fields.pop("param_descriptions", None)
        if descriptions and "args_schema" in fields:
            raise ConfigurationError("With an args_schema, describe the parameters there, not in param_descriptions.")
        if not {"args_schema", "description"} <= fields.keys():
            signature = signature_of(func, descriptions)
            fields = {"description": signature.description, "args_schema": signature.arguments, **fields}
        named = getattr(func, "func", func)
        return cls(**{"name": getattr(named, "__name__", type(named).__name__), **fields}, func=func)

    @cached_property
    def function(self) -> Callable[..., Any]:
        return self.func

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)


@overload
def tool[**P, R](function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> "FunctionTool[P, R]": ...
@overload
def tool[**P, R](
    name: str = ..., /, **options: Unpack[ToolOptions]
) -> "Callable[[Callable[P, R]], FunctionTool[P, R]]": ...
def tool(first: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function: `@tool`, `@tool("Name")` or `@tool(requires_approval=True)`."""
    if callable(first):
        return StructuredTool.from_function(first, **options)
    if first is not None:
        options["name"] = first
    return lambda function: StructuredTool.from_function(function, **options)


def ToolConfirmation(tool: Any, message: str | None = None) -> BaseTool:
    """A copy of the tool that needs a person's approval, asked for with `message`."""
    return as_tool(tool).model_copy(update={"requires_approval": True, "approval_message": message})


def as_tool(given: Any) -> BaseTool:
    if isinstance(given, BaseTool):
        return given
    if isinstance(given, type):
        raise ConfigurationError(f"tools= got the class {given.__name__}. Pass an instance: {given.__name__}().")
    if not isroutine(given) and (fields := foreign_fields(given)):
        return StructuredTool(**fields)
    if not callable(given):
        raise ConfigurationError(f"tools= takes functions and BaseTool objects, but got a {type(given).__name__}.")
    return StructuredTool.from_function(given)


def is_toolset(given: Any) -> bool:
    """It has `async get_tools()`, which is awaited when work begins. MCP servers are toolsets."""
    return type(given) is not StructuredTool and hasattr(type(given), "get_tools")


def tools_by_name(given: Iterable[Any]) -> dict[str, BaseTool]:
    """Keyed by the name that the model sees."""
    tools: dict[str, BaseTool] = {}
    for item in [item if type(item) is StructuredTool else as_tool(item) for item in given if not is_toolset(item)]:
        other = tools.setdefault(item.spec.name, item)
        if other is not item and other.function != item.function:
            raise ConfigurationError(
                f"The tools {other.name!r} and {item.name!r} would both be {item.spec.name!r} to the model. "
                "Rename one, or give an MCP server a prefix=."
            )
        if other is not item and item.requires_approval:
            tools[item.spec.name] = item
    return tools


def _as_tool_list(given: Any) -> list[BaseTool]:
    if given is not None and not isinstance(given, list | tuple):
        raise ConfigurationError("tools= takes a list, as in tools=[search].")
    return [*tools_by_name(given or ()).values(), *filter(is_toolset, given or ())]


Tools = Annotated[list[Any], BeforeValidator(_as_tool_list)]
