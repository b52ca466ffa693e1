"""What can be checked of a block without running it."""

import ast
import pkgutil
import re
import subprocess
from glob import glob
from itertools import pairwise
from pathlib import Path

from typer.main import get_command

import kfac_analysis as ka
from kfac_analysis.cli import app
from kfac_analysis.training.naming import is_import_path
from manual.blocks import FOLDERS, ROOT

_PACKAGES = {"kf": "kfac_family", "ka": "kfac_analysis"}


def check_python(block):
    for node in ast.walk(ast.parse(block.code, block.place)):
        match node:
            case ast.Attribute(value=ast.Name(id=short), attr=name) if short in _PACKAGES:
                pkgutil.resolve_name(f"{_PACKAGES[short]}:{name}")
            case ast.ImportFrom(module=str(module), names=names) if module.startswith("kfac_"):
                for alias in names:
                    pkgutil.resolve_name(f"{module}.{alias.name}")


def check_shell(block):
    subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)
    for words in block.commands():
        for before, word in pairwise(["", *words]):
            if before != "--out" and "/" in word and word.partition("/")[0] in FOLDERS:
                _assert_exists(word.partition("::")[0])
        if Path(words[0]).name == "kfac-family":
            _check_command(words[1:])
        elif words[0] == "make":
            targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
            for word in words[1:]:
                assert word in targets or "=" in word, f"the Makefile has no target {word}"


def _check_command(arguments):
    """Parse with the real command line, whose commands here only keep what they are given."""
    group, given = get_command(app), {}
    for command in group.commands.values():
        command.callback = given.update
    group.main(arguments, "kfac-family", standalone_mode=False)
    if "experiment" in given:
        _assert_exists(given["experiment"])
    methods = [given.get("method"), given.get("trained_with"), *given.get("methods", "").split(",")]
    for registry, names in ((ka.PROBLEMS, [given.get("problem")]), (ka.METHODS, methods)):
        for name in filter(None, names):
            assert is_import_path(name) or name in registry, f"there is no {registry.kind} {name}"


def _assert_exists(path):
    pattern = re.sub(r"\$\{?\w+\}?", "*", str(path))
    assert glob(pattern) or glob(pattern, root_dir=ROOT), f"{path} does not exist"
