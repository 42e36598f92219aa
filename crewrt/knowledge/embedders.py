"""From what a user gives as `embedder` to something that embeds."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from crewrt.errors import ConfigurationError
from crewrt.extras import require_extra
from crewrt.threads import call_user

_LOCAL = ("local", "onnx", "minilm")


class Embedder:
    """A function from a list of texts to a list of vectors, with the name under which its vectors are stored."""

    def __init__(self, function: Callable[[list[str]], Any], name: str | None = None) -> None:
        self.function, self.name = function, name or _name_of(function)
        self.identity = self.name, *_settings_of(function)
        """Two of one name may yet send text to different places."""

    async def embed(self, texts: list[str]) -> Any:
        return await call_user(self.function, texts)

    def __repr__(self) -> str:
        return f"Embedder({self.name!r})"


def as_embedder(given: Any) -> Embedder | None:
    if given is None:
        return None
    embedder = _chosen(given)  # first, since a local one needs a larger extra
    require_extra("An embedder", "vectors", "numpy")
    return embedder


def _chosen(given: Any) -> Embedder:
    if isinstance(given, Embedder):
        return given
    if isinstance(given, str):
        provider, _, model = given.partition("/")
        given = {"provider": provider, "config": {"model": model} if model else {}}
    if isinstance(given, Mapping) and isinstance(given.get("provider"), str) and given.keys() <= {"provider", "config"}:
        return _from_provider(given["provider"].lower(), dict(given.get("config") or {}))
    if callable(given):
        return Embedder(given() if isinstance(given, type) else given)
    raise ConfigurationError(
        "An embedder is 'local', a name such as 'openai/text-embedding-3-small', a function of a list of texts, "
        "or {'provider': ..., 'config': {...}}."
    )


def _from_provider(provider: str, config: dict[str, Any]) -> Embedder:
    if provider == "custom":
        if not callable(function := config.get("embedding_callable") or config.get("embedder")):
            raise ConfigurationError("A custom embedder needs config={'embedding_callable': function}.")
        return _chosen(function)
    # Providers lie above this layer, so they are found by name, as those of models are.
    if provider in _LOCAL:
        require_extra("The local embedder", "minilm", "numpy", "onnxruntime", "tokenizers", "huggingface_hub")
        embed = import_module("crewrt.providers.embeddings_local").local_model(config)
    else:
        embed = import_module("crewrt.providers.embeddings").EmbeddingsEndpoint(provider, config)
    return Embedder(embed, embed.name)


def _settings_of(function: Any) -> list[str | int]:
    """The texts that it holds, and which objects. Numbers are left out, as they are often counters."""
    owner = getattr(function, "__self__", function)
    held = [owner.settings] if hasattr(owner, "settings") else list(getattr(owner, "__dict__", {}).values())
    with suppress(ValueError):  # a cell that is not filled yet
        held += [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    return [each if isinstance(each, str) else id(each) for each in held if not isinstance(each, int | float)]


def _name_of(function: Any) -> str:
    """With a digest of its code, so that an edit counts as another embedder."""
    named = function if hasattr(function, "__qualname__") else type(function)
    code = getattr(function, "__code__", None)
    if code is None:
        return str(named.__qualname__)
    constants = [each for each in code.co_consts if isinstance(each, str | int | float | tuple)]
    return f"{named.__qualname__}:{hashlib.sha256(repr((code.co_code, constants)).encode()).hexdigest()[:8]}"
