"""`LLM`: a model, its settings, and one call to it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Unpack

from pydantic import BaseModel, Field, InstanceOf, SecretStr, ValidationInfo, field_validator, model_validator

from crewrt.definition import Definition
from crewrt.errors import ConfigurationError, LLMConfigurationError, LLMError, LLMRefusalError, OutputValidationError
from crewrt.llm import registry
from crewrt.llm.call import ModelCall
from crewrt.llm.messages import Conversation, Provider, Reply, Schema, as_messages
from crewrt.llm.rates import Quota, RateLimiter
from crewrt.llm.schemas import schema_of
from crewrt.llm.window import SHORTEST_CUT, room_in
from crewrt.runtime.blocking import block_on
from crewrt.runtime.jobs import outcome, start
from crewrt.runtime.scope import host_scope

if TYPE_CHECKING:
    from crewrt.typed import LLMKeywords

Messages = str | Sequence[Mapping[str, Any]]
Rate = Annotated[int, Field(ge=1)] | InstanceOf[RateLimiter] | None

_INHERITED = ("environment", "max_retries", "response_format", "timeout", "total_timeout")
"""What a fallback that is given by name takes from its `LLM`. Other settings may not suit another model."""

_TOKEN_LIMITS = {"max_tokens", "max_completion_tokens", "max_output_tokens"}


class LLM(Definition):
    """`LLM("vendor/model")`. Keys and URLs that are not given come from the environment, at the first call."""

    model: str
    base_url: str | None = Field(default=None, alias="api_base", exclude=True)
    api_key: SecretStr | None = Field(default=None, exclude=True)
    api: Literal["completions", "responses"] = "completions"
    api_version: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = Field(default=None, alias="max_completion_tokens", gt=0)
    stop: list[str] | str | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    reasoning_effort: str | None = None
    thinking: dict[str, Any] | None = None
    response_format: type[BaseModel] | dict[str, Any] | None = None
    stream: bool = False
    """Stream from the provider even when the run is not streamed, so that chunk events fire."""
    can_stream: bool = True
    """False never asks the provider for a stream. A streamed run then gets each reply as one chunk."""
    context_window: int | None = Field(default=None, alias="context_window_size", gt=0)
    """In tokens. When it is given, agents fit each request to it before sending."""
    vision: bool | None = None
    timeout: float | None = Field(default=600, gt=0)
    """The longest silence from the server, in seconds."""
    total_timeout: float | None = Field(default=7200, gt=0)
    """The longest that one request may take, in seconds, however steadily its reply arrives."""
    max_retries: int = Field(default=2, ge=0)
    default_headers: dict[str, SecretStr] = Field(default={}, alias="extra_headers", exclude=True)
    extra_body: dict[str, Any] = Field(default={}, alias="additional_params", exclude=True)
    """Merged into each request body as it is."""
    prompt_caching: bool | Literal["5m", "1h"] | None = None
    """For Anthropic's protocol. None marks only requests to Claude that are likely to be followed up."""
    max_rpm: Rate = Field(default=None, exclude=True)
    max_tpm: Rate = Field(default=None, exclude=True)
    environment: dict[str, SecretStr] | None = Field(default=None, exclude=True)
    """Variables that win over the process's own."""
    fallbacks: Sequence[Any] = Field(default=(), exclude=True)
    """Models to ask in turn when this one fails: anything that `llm=` takes."""

    def __init__(self, model: str | None = None, **keywords: "Unpack[LLMKeywords]") -> None:
        settings: dict[str, Any] = dict(keywords)
        for name in settings.keys() & {"endpoint", "azure_endpoint"}:
            settings["base_url"] = settings.pop(name) or settings.get("base_url")
        super().__init__(model=registry.default_model() if model is None else model, **settings)

    @classmethod
    def from_env(cls, path: str | PathLike[str] = ".env", model: str | None = None, **settings: Any) -> Self:
        """Take the model, key and address from a .env file. `os.environ` fills gaps, and is not changed."""
        from crewrt.llm.env_file import choose_model, read_variables

        variables = read_variables(path)
        return cls(choose_model(path, variables, model), environment=variables, **settings)

    @field_validator("fallbacks")
    @classmethod
    def _as_models(cls, given: Sequence[Any], info: ValidationInfo) -> list[LLM]:
        inherited = {name: info.data[name] for name in _INHERITED if name in info.data}
        return [
            LLM(one, **inherited) if isinstance(one, str) and one not in registry.registered else as_llm(one)
            for one in given
        ]

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        self._check_room()
        if self.model not in registry.registered:
            resolve_name(self.route()[0].provider)  # imports it now, not later on a busy event loop
        return self

    def _check_room(self) -> None:
        if self.context_window and self.max_tokens and room_in(self.context_window, self.max_tokens) < SHORTEST_CUT:
            raise ConfigurationError(
                f"max_tokens={self.max_tokens} leaves no room for a request in the "
                f"context_window={self.context_window} of {self.model!r}, which holds both, with a tenth to spare. "
                "Lower max_tokens, or leave it out."
            )

    def route(self) -> tuple[registry.Vendor, str]:
        vendor, name = registry.route(self.model, has_base_url=bool(self.base_url) or self._suits_openai_url())
        if vendor.name == "gemini":
            address = (self.base_url or self.variable(*vendor.url_variables) or "").rstrip("/")
            if address.endswith(("/openai", "/chat/completions")):  # Google's compatible endpoint
                vendor = replace(vendor, provider=registry.CHAT)
        if self.api == "responses":
            if vendor.responses_provider is None:
                raise LLMConfigurationError(f"The model {self.model!r} has no Responses API. Leave out api=.")
            vendor = replace(vendor, provider=vendor.responses_provider)
        return vendor, name

    def _suits_openai_url(self) -> bool:
        if not (url := self._openai_url()) or "/" not in self.model:
            return bool(url)
        # An unknown prefix may be a vendor's, for whom alone the prompt and a key given here were meant.
        return not (self.api_key or self.default_headers) and registry.is_local_name(self.model, url)

    def _openai_url(self) -> str | None:
        return self.variable(*registry.VENDORS["openai"].url_variables)

    @property
    def limits_tokens(self) -> bool:
        """Whether the user has capped its replies, in our words or the provider's."""
        return bool(self.max_tokens or _TOKEN_LIMITS & self.extra_body.keys())

    def explain_prefix(self, error: LLMError) -> None:
        """Add the fix to an error that may come of taking a model's owner, as in `google/gemma-3`, for a vendor."""
        prefix, _, name = self.model.partition("/")
        if not (name and "/" not in name and registry.vendor_named(prefix) and (self.base_url or self._openai_url())):
            return
        if isinstance(error, LLMConfigurationError):
            may_be_the_cause = prefix != "openai" and not self.base_url
        else:  # servers refuse Gemini's protocol in many ways, even with a 200
            may_be_the_cause = type(error) is LLMError and (error.status == 404 or prefix == "google")
        if may_be_the_cause:
            error.args = (f"{error} {registry.whole_name_hint(self.model)}",)

    def variable(self, *names: str) -> str | None:
        """The first of these variables that is set."""
        own = self.environment or {}
        return next((own[name].get_secret_value() for name in names if name in own), None) or registry.first_variable(
            names
        )

    def resolved(self) -> LLM:
        """The model to ask: this one, unless its name is registered as another."""
        return self if registry.registered.get(self.model, self) is self else self._as_registered

    @cached_property
    def _as_registered(self) -> LLM:
        """Settings that were given here win. None leaves a setting open, unless it turns one off."""
        named = as_llm(registry.registered[self.model])
        given = {name: getattr(self, name) for name in self.model_fields_set - {"model"}}
        own = {name: value for name, value in given.items() if value is not None or LLM.model_fields[name].default}
        if not own:
            return named
        variant = named.model_copy(update=own)
        variant._check_room()
        if not own.keys() & {"max_rpm", "max_tpm"}:
            vars(variant)["quota"] = named.quota
        return variant

    def successors(self) -> list[LLM]:
        """The fallbacks, each followed by its own, and each once."""
        found: list[LLM] = []
        pending = list(self.fallbacks)
        while pending:
            if (llm := pending.pop(0).resolved()) is not self and llm not in found:
                found.append(llm)
                pending[:0] = llm.fallbacks
        return found

    @cached_property
    def quota(self) -> Quota:
        return Quota(self.max_rpm, self.max_tpm)

    @cached_property
    def provider(self) -> Provider:
        vendor, name = self.route()
        try:
            return resolve_name(vendor.provider)(self, vendor, name)  # type: ignore[no-any-return]
        except LLMConfigurationError as error:
            self.explain_prefix(error)
            raise

    def takes_images(self) -> bool:
        return self.route()[0].name not in ("local", "deepseek", "cerebras") if self.vision is None else self.vision

    def check(self) -> None:
        """Raise now if the key or the address is missing or malformed."""
        first = self.resolved()
        for llm in (first, *first.successors()):
            llm.provider  # noqa: B018

    async def complete(
        self,
        messages: Messages,
        *,
        tools: Iterable[Any] | None = None,
        tool_choice: str | None = None,
        parallel_tool_calls: bool | None = None,
        response_format: type[BaseModel] | None = None,
        stream: bool = False,
    ) -> Reply:
        """Make one call, with retries and hooks. Inside a run it is a step of that run.

        `tools` holds tool objects or OpenAI-style definitions. Calls to them are returned, not run.
        """
        call = ModelCall(
            self.resolved(), Conversation(as_messages(messages)), [_as_schema(tool) for tool in tools or ()]
        )
        call.tool_choice, call.parallel_tool_calls, call.streamed = tool_choice, parallel_tool_calls, stream
        call.output = schema_of(response_format) if response_format else None
        return await self._perform(call)

    async def _perform(self, call: ModelCall) -> Reply:
        if host := host_scope():
            call.known_fingerprint = call.fingerprint()
        return await outcome(start(call, host, self.model))  # type: ignore[no-any-return]

    async def acall(self, messages: Messages) -> str:
        """The text of one reply. Text can't show that it is unfinished, so only a cut that was asked for passes."""
        call = ModelCall(self.resolved(), Conversation(as_messages(messages)))
        reply = await self._perform(call)
        if reply.refusal:
            raise LLMRefusalError(f"{call.answerer().model} gave no whole answer: {reply.refusal}")
        if reply.finish_reason == "length" and not (llm := call.answerer()).limits_tokens:
            raise OutputValidationError(
                f"The token limit of {llm.model} cut off its answer. Set max_tokens, or take the part that came "
                "with (await llm.complete(...)).text.",
                raw=reply.text,
            )
        return reply.text

    def call(self, messages: Messages) -> str:
        """`acall` for code that is not async."""
        return block_on(lambda: self.acall(messages), "llm.acall")

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        yield "model", self.model
        if self.base_url:
            yield "base_url", without_secrets(self.base_url)


class CustomLLM(LLM):
    """A user's function or object, standing in for a model."""

    target: Any = Field(default=None, exclude=True)

    def route(self) -> tuple[registry.Vendor, str]:
        return registry.Vendor("custom", "crewrt.providers.custom:CustomModel"), self.model

    def resolved(self) -> LLM:
        return self  # its name is only a label


class BaseLLM:
    """An optional base for a model of your own: add `call(messages, ...)` or `acall`."""

    def __init__(self, model: str = "custom", temperature: float | None = None, **settings: Any) -> None:
        vars(self).update(settings, model=model, temperature=temperature)


def as_llm(given: Any) -> LLM:
    """What `llm=` may be: nothing, a name, an `LLM`, a function, or an object with `call` or `acall`."""
    if isinstance(given, LLM):
        return given.resolved()
    if given is None or isinstance(given, str):
        name = given or registry.default_model()
        return as_llm(registry.registered[name]) if name in registry.registered else LLM(name)
    if not (callable(given) or hasattr(given, "call") or hasattr(given, "acall")):
        raise ConfigurationError(
            f"llm= takes a model name, an LLM, a function or an object with call(), but got a {type(given).__name__}."
        )
    name = getattr(given, "model", None) or getattr(given, "__name__", type(given).__name__)
    return CustomLLM(model=name if isinstance(name, str) else type(given).__name__, target=given)


def without_secrets(url: str) -> str:
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", url)


def _as_schema(tool: Any) -> Schema:
    if isinstance(tool, Mapping):
        spec = tool.get("function", tool)
        parameters = spec.get("parameters") or spec.get("input_schema") or {"type": "object", "properties": {}}
        return Schema(spec["name"], spec.get("description", ""), parameters)
    schema = getattr(tool, "spec", tool)
    if not isinstance(schema, Schema):
        raise ConfigurationError("tools= takes tools or OpenAI-style definitions. Wrap a plain function with tool().")
    return schema
