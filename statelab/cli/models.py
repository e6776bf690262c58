"""Finds what the arguments of `statelab access` name: a workdir, a config or a hub model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ssm_hybrid.access import Access, from_config
from statelab.data.corpus import documents

CONFIG = "config.json"
MAX_CONFIG_BYTES = 2**25


def read_models(sources: Sequence[str], dtype: str) -> tuple[dict[str, Access], dict[str, str]]:
    """The models by name, and the reason for each source that is refused. Repeats count once."""
    models: dict[str, Access] = {}
    refused, seen = {}, set()
    for source in sources:
        prefix = f"{source}: " if len(sources) > 1 else ""
        try:
            if source.startswith("gs://"):
                models |= _arms(source, prefix)
            elif (file := _locate(source)) not in seen:
                seen.add(file)
                if {"study", "cells"} <= (config := _parse(file)).keys():
                    models |= _arms(str(file.parent), prefix)
                else:
                    models[source] = from_config(config, dtype)
        except (ValueError, OSError) as error:
            refused[source] = str(error)
    return models, refused


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if not source or not path.exists():
        return _download(source)
    if path.is_dir() and not (path := path / CONFIG).exists():
        raise ValueError(f"the folder has no {CONFIG}")
    # Only the folder is resolved: in the hub's cache, models with equal configs link to one file.
    return path.parent.resolve() / path.name


def _download(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    if name.lower().endswith(".json"):
        raise ValueError("there is no such file")
    try:
        return Path(hf_hub_download(name, CONFIG))
    except errors.HFValidationError:
        raise ValueError("it is neither a path nor a hub name such as owner/model") from None
    except errors.GatedRepoError:
        raise ValueError("the model is gated: accept its terms, then run `hf auth login`") from None
    except (OSError, errors.EntryNotFoundError) as error:
        # Where the hub refuses or cannot be reached, the error that says so is the cause.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        reason = str(cause or error).strip().partition("\n")[0]
        raise ValueError(f"it is not a path, and the hub gave no {CONFIG}: {reason}") from error


def _parse(file: Path) -> dict[str, Any]:
    if not file.is_file() or file.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"a config must be a file of at most {MAX_CONFIG_BYTES >> 20} MiB")
    (text,) = documents(str(file)).values()
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"a config is a JSON object, not a {type(config).__name__}")
    return config


def _arms(path: str, prefix: str) -> dict[str, Access]:
    from statelab.launch.reporting import access_of_arms
    from statelab.launch.studies import find_study, studies
    from statelab.launch.workdir.store import Workdir

    manifest = (workdir := Workdir(path)).manifest()
    built_in = manifest.study_file is None and manifest.study in studies()
    if not built_in and any(entry.access is None for entry in manifest.cells):
        raise ValueError(
            "it has no record of its arms' states; run its study there again to add one"
        )
    if not (arms := access_of_arms([workdir], find_study(manifest.study) if built_in else None)):
        raise ValueError(f"no arm of study {manifest.study!r} has a state to measure")
    return {prefix + name: access for name, access in arms.items()}
