"""Hugging Face tokenizers."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import huggingface_hub
from tokenizers import Tokenizer

FILE = "tokenizer.json"


class Opened(NamedTuple):
    codec: Any
    digest: bytes  # of its file, which another version of the library reads alike


@functools.cache
def open_tokenizer(name: str) -> Opened:
    """By its name on the hub, or from its file or folder, on disk or in a bucket."""
    try:
        store, path = fsspec.url_to_fs(_file_of(name))
        described = json.loads(store.cat_file(path)) | {"truncation": None, "padding": None}
        tokenizer: Any = Tokenizer.from_str(text := json.dumps(described))
        # Version 1 encodes once compiled. transformers still holds its users at 0.23.
        codec = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # the library raises plain Exceptions
        reason = (str(error) or type(error).__name__).splitlines()[0][:200]
        raise ValueError(f"cannot open the {FILE} of {name}: {reason}") from error
    return Opened(codec, hashlib.sha256(text.encode()).digest())


def vocabulary_of(name: str) -> int:
    return max(open_tokenizer(name).codec.get_vocab().values()) + 1


def _file_of(name: str) -> str:
    if name.lower().endswith(".json"):
        return name
    if "://" in name or Path(name).expanduser().exists():
        return f"{name.rstrip('/')}/{FILE}"
    # The copy that a run began with, and no request for each point of a sweep.
    cached = huggingface_hub.try_to_load_from_cache(name, FILE)
    return cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(name, FILE)
