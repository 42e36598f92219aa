"""Read a model's settings from a .env file, leaving the process's environment as it is."""

from collections.abc import Mapping
from io import StringIO
from os import PathLike
from pathlib import Path

from dotenv import dotenv_values

from crewrt.errors import LLMConfigurationError
from crewrt.llm import registry


def read_variables(path: str | PathLike[str]) -> dict[str, str]:
    try:
        data = Path(path).expanduser().read_bytes()
        # Windows editors add a byte order mark, and PowerShell writes UTF-16.
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "It is not UTF-8 text"
        raise LLMConfigurationError(f"The env file {str(path)!r} can't be read. {reason}.") from None
    values = dotenv_values(stream=StringIO(text, newline=None))
    return {name: value.strip() for name, value in values.items() if value and value.strip()}


def choose_model(path: str | PathLike[str], variables: Mapping[str, str], model: str | None) -> str:
    """A name with no known prefix goes to the vendor that the file sets up."""
    vendors = [v for v in registry.VENDORS.values() if variables.keys() & {*v.key_variables, *v.url_variables}]
    model = model or next((variables[name] for name in registry.MODEL_VARIABLES if name in variables), None)
    if model is None:
        if vendor := next((vendor for vendor in vendors if vendor.default_model), None):
            return f"{vendor.name}/{vendor.default_model}"
        raise LLMConfigurationError(
            f"The env file {str(path)!r} names no model. Add MODEL=... or a key such as OPENAI_API_KEY, or pass model=."
        )
    prefix, slash, _ = model.partition("/")
    if not vendors or model in registry.registered or (slash and registry.vendor_named(prefix)):
        return model
    usual = registry.route(model, has_base_url=bool(slash))[0]
    return f"{(usual if usual in vendors else vendors[0]).name}/{model}"
