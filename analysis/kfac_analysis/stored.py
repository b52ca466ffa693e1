"""The version that every file of a run or an experiment carries."""

import json
from pathlib import Path
from typing import Any

from kfac_analysis.atomic import write_text
from kfac_analysis.errors import DamageError

FORMAT_VERSION = 2
VERSION_KEY = "kfac_family_format"


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({VERSION_KEY: FORMAT_VERSION, **content}, indent=2) + "\n")


def read_json(path: Path, advice: str = "") -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise DamageError(path, f"cannot be read ({error.strerror})", advice) from error
    except (ValueError, RecursionError) as error:
        raise DamageError(path, f"is not valid JSON ({error})", advice) from error
    return versioned(content, path, advice)


def versioned(content: object, path: Path, advice: str) -> dict[str, Any]:
    if not isinstance(content, dict) or type(version := content.get(VERSION_KEY)) is not int:
        raise DamageError(path, "was not written by kfac-family", advice)
    if not 1 <= version <= FORMAT_VERSION:
        fault = f"has format {version}, and this version of kfac-family reads formats 1 to {FORMAT_VERSION}"
        raise DamageError(path, fault, advice)
    return content
