"""From what a user gives as `embedder` to something that embeds."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from inspect import isfunction
from itertools import chain
from typing import Any

from crewrt.errors import ConfigurationError
from crewrt.extras import require_extra
from crewrt.runtime.values import fingerprint_of
from crewrt.threads import call_user

_LOCAL = ("local", "onnx", "minilm")


class Embedder:
    """A function from a list of texts to a list of vectors, with the name under which its vectors are stored."""

    def __init__(self, function: Callable[[list[str]], Any], name: str | None = None) -> None:
        self.function, self.name = function, name or _name_of(function)
        self.identity: object = self.name, *_settings_of(function)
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
    if isinstance(given, type):
        return _made_from(given, Embedder(given()))
    if callable(given):
        return Embedder(given)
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
    return _made_from((embed.name, fingerprint_of(config)), Embedder(embed, embed.name))


def _made_from(recipe: object, embedder: Embedder) -> Embedder:
    embedder.identity = recipe
    return embedder


def _settings_of(function: Any) -> list[Any]:
    """What it is bound to: plain values as they are, and which objects."""
    if isinstance(function, partial):
        held = [*function.args, *chain(*function.keywords.items())]
        return [_name_of(function.func), *_settings_of(function.func), *map(_mark_of, held)]
    if not isfunction(function):
        return [id(getattr(function, "__self__", function))]
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    with suppress(ValueError):  # a cell that is not filled yet
        held += [cell.cell_contents for cell in function.__closure__ or ()]
    return [id(function.__code__), *map(_mark_of, held)]


def _mark_of(value: Any) -> Any:
    return repr(value) if isinstance(value, str | int | float) else id(value)


def _name_of(function: Any) -> str:
    """With a digest of its code, so that an edit counts as another embedder."""
    named = function if hasattr(function, "__qualname__") else type(function)
    code = getattr(function, "__code__", None)
    if code is None:
        return str(named.__qualname__)
    constants = [each for each in code.co_consts if isinstance(each, str | int | float | tuple)]
    return f"{named.__qualname__}:{hashlib.sha256(repr((code.co_code, constants)).encode()).hexdigest()[:8]}"
