"""Follows a page as its reader would, in the working folder."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack, contextmanager
from glob import glob
from importlib import invalidate_caches
from pathlib import Path
from unittest.mock import patch

from typer.testing import CliRunner

import kfac_analysis as ka
import kfac_family as kf
from kfac_analysis.cli import app
from manual.blocks import FOLDERS, ROOT, is_operator
from manual.checks import check_python, check_shell

_DATA_FORMATS = {"toml": tomllib.loads, "json": json.loads}


def follow(blocks, slow=False):
    """Run the blocks in order. Those marked "not run" are only checked, and so are the slow ones unless `slow`."""
    for folder in FOLDERS:
        if any(f"{folder}/" in block.code for block in blocks):
            shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    reader = _Reader()
    with reader.new_process():
        for block in blocks:
            try:
                reader.read(block, run=block.marker is None or (slow and block.marker == "slow"))
            except Exception as error:
                error.add_note(f"In the block at {block.place}. CONTRIBUTING.md says how to mark one that cannot run.")
                raise


class _Reader:
    def __init__(self):
        registries = (ka.METHODS, ka.PROBLEMS, kf.ESTIMATORS, kf.DAMPING, kf.SOLVERS, kf.STEP_RULES, kf.ADAPTERS)
        self.built_in = [(registry, dict(registry)) for registry in registries]
        self.names = {"__name__": "__main__"}

    def read(self, block, run):
        if block.title:
            Path(block.title).parent.mkdir(parents=True, exist_ok=True)
            Path(block.title).write_text(block.code, encoding="utf-8")
            invalidate_caches()
        if block.language == "python":
            (self._run_python if run else check_python)(block)
        elif block.language == "sh":
            (self._run_shell if run else check_shell)(block)
        elif block.language in _DATA_FORMATS:
            _DATA_FORMATS[block.language](block.code)
        else:
            assert block.language == "text" or block.title, "fence code as python or sh, and output as text"

    def _run_python(self, block):
        if block.title:
            with self.new_process():
                runpy.run_path(block.title, run_name="__main__")
        else:
            exec(compile(block.code, block.place, "exec"), self.names)

    def _run_shell(self, block):
        for words in block.commands():
            assert not {"make", "pip"} & {Path(word).name for word in words[:3]}, "installing and make need a marker"
        lines = list(block.lines())
        if "$" in block.code or any(words[0] != "kfac-family" or any(map(is_operator, words)) for words in lines):
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            subprocess.run(["bash", "-eo", "pipefail", "-c", block.code], env=os.environ | {"PATH": path}, check=True)
            return
        for words in lines:  # in this process, which has imported torch already
            with self.new_process():
                arguments = [found for word in words[1:] for found in sorted(glob(word)) or [word]]
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output

    @contextmanager
    def new_process(self):
        """Neither what the page registers nor the modules that it saves cross this boundary."""
        outer = _forget_own_modules()
        with ExitStack() as stack:
            stack.callback(sys.modules.update, outer)
            stack.callback(_forget_own_modules)
            stack.enter_context(patch.object(sys, "path", [os.getcwd(), *sys.path]))
            for registry, entries in self.built_in:
                stack.enter_context(patch.object(registry, "_entries", dict(entries)))
            yield


def _forget_own_modules():
    names = {path.stem for path in Path().rglob("*.py")} & sys.modules.keys()
    files = {name: Path(getattr(sys.modules[name], "__file__", None) or "/") for name in names}
    return {name: sys.modules.pop(name) for name, file in files.items() if file.resolve().is_relative_to(Path.cwd())}
