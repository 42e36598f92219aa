"""From the name of a local model to a GGUF file on disk."""

import os
import sys
from fnmatch import fnmatch
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # the hub's client reads it on import

import huggingface_hub as hub
from filelock import FileLock

from crewrt import console
from crewrt.errors import LLMConfigurationError
from crewrt.providers.downloads import downloading
from crewrt.providers.gguf_convert import check_convertible, convert

_PREFERRED = ("*q4_k_m*", "*q8_0*", "*")
_SOURCE_FILES = ["tokenizer.json", "tokenizer_config.json", "model*.safetensors"]


def gguf_file(model: str) -> Path:
    """`model` is a GGUF path, `owner/repo`, or `owner/repo:part-of-a-file-name`."""
    path = Path(model).expanduser()
    if path.is_file():
        return path
    repository, _, wanted = model.partition(":")
    if repository.lower().endswith(".gguf") or repository.count("/") != 1:
        raise LLMConfigurationError(
            f"There is no file {str(path)!r}. Write local/<path to a .gguf file> (local//abs/path.gguf for an "
            "absolute one), or local/<owner>/<repository> for a model on the Hugging Face hub."
        )
    folder = hub.cached_assets_path("crewrt", *repository.split("/"))
    # A note of the file that this name led to, so that later starts need no network.
    note = folder / f"{Path(wanted).name or 'default'}.path"
    with FileLock(folder / "lock"):
        if not (note.exists() and Path(note.read_text("utf-8")).is_file()):
            note.write_text(str(_fetch(repository, wanted, folder)), "utf-8")
        return Path(note.read_text("utf-8"))


def _fetch(repository: str, wanted: str, folder: Path) -> Path:
    with downloading(repository, otherwise="point to a file: local/<path to a .gguf file>"):
        files = sorted(hub.list_repo_files(repository))
        names = [name for name in files if name.endswith(".gguf")]
        if names or wanted:
            return Path(hub.hf_hub_download(repository, _choose(repository, names, wanted)))
        config = Path(hub.hf_hub_download(repository, "config.json"))
        check_convertible(config, repository)
        source = config.parent  # named after its commit, which the other files must come from too
        for name in files:
            if any(fnmatch(name, pattern) for pattern in _SOURCE_FILES):
                hub.hf_hub_download(repository, name, revision=source.name)
    console.write("Converting it to GGUF.\n", sys.stderr)
    draft = folder / "draft.gguf"
    convert(source, draft)
    return draft.replace(folder / "q8_0.gguf")


def _choose(repository: str, names: list[str], wanted: str) -> str:
    whole_models = [name for name in names if "mmproj" not in name and "-of-0" not in name]
    for pattern in (f"*{wanted.lower()}*",) if wanted else _PREFERRED:
        for name in whole_models:
            if fnmatch(name.lower(), pattern):
                return name
    raise LLMConfigurationError(f"{repository} has no one-file GGUF model that matches {wanted!r}. It has: {names}.")
