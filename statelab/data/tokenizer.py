"""Hugging Face tokenizers."""

import functools
from pathlib import Path
from typing import Any

import fsspec
from tokenizers import Tokenizer

FILE = "tokenizer.json"


@functools.cache
def open_tokenizer(name: str) -> Any:
    """By its name on the hub, or from its file or folder, on disk or in a bucket."""
    try:
        if "://" in name or name.endswith(".json") or Path(name).expanduser().exists():
            file = name if name.endswith(".json") else f"{name.rstrip('/')}/{FILE}"
            store, path = fsspec.url_to_fs(file)
            tokenizer = Tokenizer.from_str(store.cat_file(path).decode("utf-8-sig"))
        else:
            tokenizer = Tokenizer.from_pretrained(name)
    except Exception as error:  # the library raises plain Exceptions
        reason = (str(error) or type(error).__name__).splitlines()[0][:200]
        raise ValueError(f"cannot open the {FILE} of {name}: {reason}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def vocabulary_of(name: str) -> int:
    return max(open_tokenizer(name).get_vocab().values()) + 1
