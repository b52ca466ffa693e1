"""The code that release 0.1.0 showed its users still runs, unchanged."""

import re
from pathlib import Path

import pytest

from kfac_analysis.data.files import DATA_VARIABLE
from manual.blocks import blocks_of
from manual.reader import follow

_TEXT = Path(__file__).with_name("release-0.1.0.txt").read_text(encoding="utf-8")
_, *_PARTS = re.split(r"^=== (.*)\n", _TEXT, flags=re.MULTILINE)
BLOCKS = {name: blocks_of(text, name) for name, text in zip(_PARTS[::2], _PARTS[1::2], strict=True)}
EXAMPLES = [name for name in BLOCKS if name.endswith(".py")]
SLOW = ("docs/analysis.md", "docs/command-line.md", "docs/convergence.md")
PAGES = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in BLOCKS if name not in EXAMPLES]


@pytest.fixture(autouse=True)
def _empty_folder_without_data(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(DATA_VARIABLE, str(tmp_path))


@pytest.mark.parametrize("page", PAGES)
def test_a_released_page_runs_and_prints_no_failure(page, capsys):
    follow(BLOCKS[page])
    assert not re.search(r"\bnan\b|diverged after", capsys.readouterr().out)


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_released_example_trains(example, capsys):
    follow(BLOCKS[example])
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", capsys.readouterr().out).groups())
    assert last < first / 2


def test_every_stored_block_is_found():
    assert (len(PAGES), len(EXAMPLES)) == (13, 3)
    assert sum(map(len, BLOCKS.values())) == len(re.findall(r"^```\w", _TEXT, re.MULTILINE))
