"""An older workdir's config.json, as today's code would have written it. Its other files stand."""

from typing import Any

ADDED_TO_CHECKPOINTS = "latest/"  # arrays that an older one lacks, and that then start at zero


def from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    config = {"train.precision": "highest"} | saved["config"]
    if saved["preset"] == "smoke" and "shallow" in config:
        config["drop_repeated_layers"] = config["shallow"]
    if "model.row_query_sd" in config:
        config["model.mirrored_heads"] = False
    cells = [cell | {"definition": _renamed(cell["definition"])} for cell in saved["cells"]]
    return saved | {"format": 2, "config": config, "cells": cells}


def _renamed(definition: dict[str, Any]) -> dict[str, Any]:
    if definition.get("task") != "Apple" or "task.length" not in definition:
        return definition  # or it is a user's class of that name
    return {key: "Bindings" if value == "Apple" else value for key, value in definition.items()}
