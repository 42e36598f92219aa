"""A model in this process: llama.cpp's server on a private loopback port, spoken to like any other."""

import atexit
import json
import secrets
import threading
from dataclasses import dataclass
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib import request as urllib_request

from pydantic import SecretStr

from crewrt.errors import ContextWindowError, LLMConfigurationError, LLMError
from crewrt.extras import needs_extra
from crewrt.llm.messages import Listener, Reply, Request
from crewrt.llm.model import LLM
from crewrt.llm.registry import VENDORS, Vendor
from crewrt.llm.window import size_of
from crewrt.providers.openai_chat import OpenAIChat
from crewrt.threads import in_thread

CONTEXT_TOKENS = 8192
DEFAULT_MAX_TOKENS = 2048
LONGEST_PROMPT = 250_000
"""In characters: 30 for each token of the context, where text has about 4."""


@dataclass(slots=True)
class LocalServer:
    url: str
    key: str
    takes_tools: bool
    engine: Any


_servers: dict[str, LocalServer] = {}
_starting = threading.Lock()
atexit.register(_servers.clear)  # llama.cpp must stop its threads while the interpreter still runs


class LocalModel:
    def __init__(self, llm: LLM, vendor: Vendor, model: str) -> None:
        if not all(map(find_spec, ("xllamacpp", "gguf", "huggingface_hub"))):
            raise LLMConfigurationError(needs_extra(f"The model {llm.model!r}", "local"))
        self._llm, self._model = llm, model
        self._client: OpenAIChat | None = None

    async def complete(self, request: Request, listener: Listener | None) -> Reply:
        # llama.cpp makes tokens of a whole prompt before it refuses it, at 40 bytes of memory for each character.
        if (size := size_of(request.messages, request.tools)) > LONGEST_PROMPT:
            raise ContextWindowError(
                f"The prompt for {self._llm.model!r} has {size:,} characters, over the limit of {LONGEST_PROMPT:,} "
                f"for its context of {CONTEXT_TOKENS:,} tokens. Send less, or use a model with a larger context window."
            )
        server = _servers.get(self._model) or await in_thread(serve, self._model)
        if request.tools and not server.takes_tools:
            raise LLMConfigurationError(
                f"The chat template of {self._llm.model!r} has no place for tools, so the model would never see "
                "them. Use a model that was trained for tool calls, or take the tools away."
            )
        if self._client is None:
            settings = {
                "base_url": server.url,
                "api_key": SecretStr(server.key),
                "max_tokens": self._llm.max_tokens or DEFAULT_MAX_TOKENS,
            }
            self._client = OpenAIChat(self._llm.model_copy(update=settings), VENDORS["local"], self._model)
            self._client.origin = self._llm.model  # the port changes with each process
        return await self._client.complete(request, listener)


def serve(model: str) -> LocalServer:
    """Fetch and load the model, once a process."""
    from crewrt.providers.model_files import gguf_file

    with _starting:
        if model not in _servers:
            path = gguf_file(model)
            server, template = _start(path, None)
            if not server.takes_tools and "<|im_start|>" in template:
                del server
                server, _ = _start(path, files(__package__).joinpath("chatml_tools.jinja").read_text("utf-8"))
            _servers[model] = server
        return _servers[model]


def _start(path: Path, template: str | None) -> tuple[LocalServer, str]:
    import xllamacpp

    key = secrets.token_urlsafe(24)
    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.n_ctx, params.warmup, params.verbosity = CONTEXT_TOKENS, False, 1
    # By default the port has no key and serves a web page to any origin.
    params.api_keys, params.hostnames, params.ui, params.offline = [key], ["127.0.0.1"], False, True
    if template:
        params.chat_template = template
    try:
        engine = xllamacpp.Server(params)
    except RuntimeError as error:
        raise LLMError(f"llama.cpp could not load {path}: {error}. Check that it is a whole GGUF model.") from None
    url = engine.listening_address
    probe = urllib_request.Request(f"{url}/props", headers={"Authorization": f"Bearer {key}"})
    with urllib_request.build_opener(urllib_request.ProxyHandler({})).open(probe, timeout=60) as response:
        props = json.load(response)
    takes_tools = props["chat_template_caps"]["supports_tools"]
    return LocalServer(f"{url}/v1", key, takes_tools, engine), props["chat_template"]
