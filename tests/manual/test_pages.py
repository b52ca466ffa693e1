"""Every code block of the manual runs, or says why it cannot and is checked."""

import re
from pathlib import Path

import pytest

import kfac_analysis as ka
import kfac_family as kf
from kfac_analysis.data.files import DATA_VARIABLE
from manual.blocks import ROOT, blocks_of
from manual.reader import follow

PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("papers/**/README.md"))]
TEXTS = {path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in PATHS}
PAGES = {name: blocks for name, text in TEXTS.items() if (blocks := blocks_of(text, name))}


@pytest.fixture(autouse=True)
def _empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_page_runs(page, monkeypatch, tmp_path):
    # With an empty data folder, a block that needs a download fails on every machine, and downloads nothing.
    monkeypatch.setenv(DATA_VARIABLE, str(tmp_path))
    follow(PAGES[page])


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(block.marker == "slow" for block in PAGES[page])])
def test_page_runs_with_its_slow_blocks(page):
    follow(PAGES[page], slow=True)


def test_reference_has_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", "\n".join(TEXTS.values()), re.MULTILINE))
    assert {f"{package.__name__}.{name}" for package in (kf, ka) for name in package.__all__} <= listed


def test_citation_has_the_present_version():
    assert f"\nversion: {kf.__version__}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")


def test_blocks_share_names_and_files_and_marked_ones_do_not_run():
    page = """
```python title="mine.py"
WORD = "saved"
```
```python
import mine
```
```python
with open("word", "w") as file:
    file.write(mine.WORD)
```
<!-- slow: it would spoil the file -->
```sh
echo slow > word
```
<!-- not run: likewise -->
```sh
echo never > word
```
"""
    follow(blocks_of(page, "page"))
    assert Path("word").read_text() == "saved"
    follow(blocks_of(page, "page"), slow=True)
    assert Path("word").read_text() == "slow\n"


MARKED = "<!-- not run: a reason -->\n"


@pytest.mark.parametrize(
    ("marker", "language", "code", "message"),
    [
        ("", "python", "undefined", "undefined"),
        ("", "sh", "false\ntrue", "exit status 1"),
        ("", "sh", "kfac-family train small-cnm", "small-cnm"),
        ("", "sh", "make docs", "need a marker"),
        ("", "console", "kfac-family list", "python or sh"),
        ("", "", "kfac-family list", "python or sh"),
        ("<!-- not run: -->\n", "python", "no_reason", "no_reason"),
        (MARKED, "python", "kf.KFACK(model)", "KFACK"),
        (MARKED, "sh", "make tests", "no target tests"),
        (MARKED, "sh", "kfac-family train --epoch 3", "--epoch"),
        (MARKED, "sh", "kfac-family train --method kfak", "no method kfak"),
        (MARKED, "sh", "for i in 1 2; do kfac-family run none.toml --shard $i/2 & done", "none.toml does not"),
        (MARKED, "sh", "torchrun examples/none.py", "none.py does not"),
    ],
)
def test_a_wrong_block_fails_with_its_place(marker, language, code, message):
    with pytest.raises(Exception, match=rf"(?s){message}.*In the block at page:\d"):
        follow(blocks_of(f"{marker}```{language}\n{code}\n```\n", "page"))
