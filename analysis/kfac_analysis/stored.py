"""The version that every file of a run or an experiment carries."""

import json
from pathlib import Path
from typing import Any

from kfac_analysis.atomic import write_text
from kfac_analysis.errors import InputError

FORMAT_VERSION = 1
VERSION_KEY = "kfac_family_format"


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({VERSION_KEY: FORMAT_VERSION, **content}, indent=2) + "\n")


def read_json(path: Path, advice: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). {advice}") from error
    return versioned(content, path, advice)


def versioned(content: object, path: Path, advice: str) -> dict[str, Any]:
    if not isinstance(content, dict) or VERSION_KEY not in content:
        raise InputError(f"{path} was not written by kfac-family. {advice}")
    if content[VERSION_KEY] != FORMAT_VERSION:
        raise InputError(
            f"{path} has format {content[VERSION_KEY]}, and this version of kfac-family reads "
            f"format {FORMAT_VERSION}. {advice}"
        )
    return content
