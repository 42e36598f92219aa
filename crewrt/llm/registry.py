"""From a model's name to its provider."""

import os
import re
from dataclasses import dataclass
from typing import Any

from crewrt.definition import did_you_mean
from crewrt.errors import LLMConfigurationError


@dataclass(frozen=True, slots=True)
class Vendor:
    name: str
    provider: str
    """`module:class`, imported on first use."""
    base_url: str = ""
    key_variables: tuple[str, ...] = ()
    url_variables: tuple[str, ...] = ()
    default_model: str | None = None
    needs_key: bool = True
    responses_provider: str | None = None
    """The one for `api="responses"`."""


CHAT = "crewrt.providers.openai_chat:OpenAIChat"
_RESPONSES = "crewrt.providers.openai_responses:OpenAIResponses"


def _compatible(name: str, base_url: str, default_model: str | None = None, *, needs_key: bool = True) -> Vendor:
    prefix = name.upper()
    url_variables = (f"{prefix}_BASE_URL", f"{prefix}_API_BASE")
    return Vendor(name, CHAT, base_url, (f"{prefix}_API_KEY",), url_variables, default_model, needs_key, _RESPONSES)


VENDORS = {
    vendor.name: vendor
    for vendor in (
        _compatible("openai", "https://api.openai.com/v1", "gpt-4.1-mini"),
        Vendor(
            "anthropic",
            "crewrt.providers.anthropic:Anthropic",
            "https://api.anthropic.com",
            ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
            ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
            "claude-haiku-4-5",
        ),
        _compatible("groq", "https://api.groq.com/openai/v1", "openai/gpt-oss-120b"),
        _compatible("openrouter", "https://openrouter.ai/api/v1", "openai/gpt-4.1-mini"),
        _compatible("deepseek", "https://api.deepseek.com", "deepseek-chat"),
        _compatible("mistral", "https://api.mistral.ai/v1", "mistral-small-latest"),
        _compatible("cerebras", "https://api.cerebras.ai/v1", "gpt-oss-120b"),
        _compatible("xai", "https://api.x.ai/v1", "grok-4"),
        Vendor(
            "gemini",
            "crewrt.providers.gemini:Gemini",
            "https://generativelanguage.googleapis.com",
            ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
            ("GOOGLE_GEMINI_BASE_URL", "GEMINI_BASE_URL", "GEMINI_API_BASE"),
            "gemini-3.1-flash-lite",
        ),
        Vendor(
            "azure",
            "crewrt.providers.azure:AzureChat",
            "",
            ("AZURE_API_KEY", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN", "AZURE_AD_TOKEN"),
            ("AZURE_ENDPOINT", "AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE"),
            responses_provider="crewrt.providers.azure:AzureResponses",
        ),
        _compatible("ollama", "http://localhost:11434/v1", needs_key=False),
        _compatible("vllm", "http://localhost:8000/v1", needs_key=False),
        Vendor("local", "crewrt.providers.local:LocalModel", needs_key=False),
    )
}
_ALIASES = {
    "hosted_vllm": "vllm",
    "ollama_chat": "ollama",
    "claude": "anthropic",
    "google": "gemini",
    "azure_openai": "azure",
}
MODEL_VARIABLES = ("MODEL", "MODEL_NAME", "OPENAI_MODEL_NAME")

_ON_THIS_MACHINE = re.compile(r"https?://(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])(:\d+)?(/|$)", re.IGNORECASE)

registered: dict[str, Any] = {}


def register_llm_provider(name: str, provider: Any) -> None:
    """Make `llm=name` mean this function, object or `LLM`. A registered name wins over a prefix."""
    registered[name] = provider


def unregister_llm_provider(name: str) -> None:
    registered.pop(name, None)


def vendor_named(prefix: str) -> Vendor | None:
    return VENDORS.get(_ALIASES.get(prefix.lower(), prefix.lower()))


def is_local_name(model: str, url: str) -> bool:
    """Whether `owner/model` may go to the server at `url` unasked. A vendor's misspelt prefix never does."""
    from difflib import get_close_matches

    owner = model.strip().partition("/")[0].lower()
    return bool(_ON_THIS_MACHINE.match(url)) and not get_close_matches(owner, [*VENDORS, *_ALIASES], cutoff=0.7)


def whole_name_hint(model: str) -> str:
    return f"If {model!r} is the model's whole name on an OpenAI-compatible server, write 'openai/{model}'."


def route(model: str, *, has_base_url: bool) -> tuple[Vendor, str]:
    """Split `vendor/model` into the vendor and the name that the vendor knows."""
    prefix, slash, rest = model.strip().partition("/")
    if not (rest if slash else prefix):
        raise LLMConfigurationError(f"{model!r} names no model. Write it as in 'openai/gpt-4o-mini'.")
    if not slash:
        maker = "anthropic" if prefix.startswith("claude") else "gemini" if prefix.startswith("gemini-") else "openai"
        return VENDORS["openai" if has_base_url else maker], prefix
    if vendor := vendor_named(prefix):
        return vendor, rest
    if has_base_url:
        return VENDORS["openai"], model
    raise LLMConfigurationError(
        f"Unknown prefix {prefix!r} in the model {model!r}.{did_you_mean(prefix, VENDORS)} "
        f"The prefixes are: {', '.join(VENDORS)}. {whole_name_hint(model)} Give that server's address as "
        "base_url= or OPENAI_BASE_URL. Or register the name with register_llm_provider()."
    )


def first_variable(names: tuple[str, ...]) -> str | None:
    return next((value for name in names if (value := os.environ.get(name, "").strip())), None)


def configured_model() -> str | None:
    """The model that the environment names, or else the default of the first vendor whose key is set."""
    defaults = (
        f"{vendor.name}/{vendor.default_model}"
        for vendor in VENDORS.values()
        if vendor.default_model and first_variable(vendor.key_variables)
    )
    return first_variable(MODEL_VARIABLES) or next(defaults, None)


def default_model() -> str:
    if model := configured_model():
        return model
    raise LLMConfigurationError(
        "No model is set. Do one of these: pass llm='openai/gpt-4o-mini' (or an LLM) to the agent; set the MODEL "
        "environment variable; set a vendor's key, such as OPENAI_API_KEY or ANTHROPIC_API_KEY; or, with no key, "
        "use llm='ollama/<model>' or llm='local/HuggingFaceTB/SmolLM2-360M-Instruct'."
    )
