"""Embeddings from a small ONNX model in this process: MiniLM, unless another is named."""

import json
import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from crewrt.errors import ConfigurationError
from crewrt.providers.downloads import downloading

MINILM = "Xenova/all-MiniLM-L6-v2"
_FILES = ("tokenizer.json", "onnx/model_quantized.onnx")
_WINDOW = 256


def local_model(config: dict[str, Any]) -> LocalEmbeddings:
    for name in config.keys() - {"model", "model_name"}:
        raise ConfigurationError(f"The local embedder's config has no {name!r}. It takes only model.")
    return _shared(str(config.get("model") or config.get("model_name") or MINILM))


class LocalEmbeddings:
    def __init__(self, model: str) -> None:
        self.model, self.name = model, f"local/{model}"
        self._lock = threading.Lock()
        self._loaded: tuple[Any, Any] | None = None

    def __call__(self, texts: list[str]) -> list[Any]:
        # One at a time: a quantized model scales by the batch, so a text's vector would depend on its neighbours.
        return [self._embed(text) for text in texts]

    def _embed(self, text: str) -> Any:
        import numpy as np

        with self._lock:
            tokenizer, session = self._loaded = self._loaded or self._load()
            encoded = tokenizer.encode(text)
            ids = [token for token, is_real in zip(encoded.ids, encoded.attention_mask, strict=True) if is_real]
        # A long text is read a window at a time, so that its end counts as much as its start.
        opening, *body, closing = ids
        states = []
        for start in range(0, len(body) or 1, _WINDOW - 2):
            row = np.array([[opening, *body[start : start + _WINDOW - 2], closing]], dtype=np.int64)
            feed = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": np.zeros_like(row)}
            states.append(session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})[0][0])
        return np.concatenate(states).mean(axis=0)

    def _load(self) -> tuple[Any, Any]:
        os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # both are read on import
        import onnxruntime
        from tokenizers import Tokenizer

        vocabulary, weights = (self._file(name) for name in _FILES)
        # The file asks for 128 tokens, which is half of what the model was made for.
        settings = {**json.loads(vocabulary.read_text("utf-8")), "truncation": None, "padding": None}
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        if hasattr(tokenizer, "compile"):
            tokenizer = tokenizer.compile() or tokenizer
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it would starve the event loop
        return tokenizer, onnxruntime.InferenceSession(str(weights), options, providers=["CPUExecutionProvider"])

    def _file(self, name: str) -> Path:
        if (folder := Path(self.model).expanduser()).is_dir():
            if not (folder / name).is_file():
                raise ConfigurationError(f"The embedder's folder {folder} must hold {' and '.join(_FILES)}.")
            return folder / name
        import huggingface_hub as hub

        with suppress(ValueError):  # a name that is not valid is explained below
            if isinstance(cached := hub.try_to_load_from_cache(self.model, name), str):
                return Path(cached)
        with downloading(f"{self.model}/{name}", otherwise=f"name a folder that holds {' and '.join(_FILES)}"):
            return Path(hub.hf_hub_download(self.model, name))


_shared = cache(LocalEmbeddings)
