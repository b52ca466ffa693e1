"""The code blocks of a Markdown page. CONTRIBUTING.md describes their titles and markers."""

import re
import shlex
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
# Commands in the manual are written for the root of a clone, and may name files in these.
FOLDERS = ("benchmarks", "docs", "examples", "papers", "tests")

_MARKER = re.compile(r"<!--\s*(not run|slow):\s*\w.*-->\s*", re.DOTALL)
_TITLE = re.compile(r'title="([^"]+)"')
_OPERATORS = "();<>|&"


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    code: str
    title: str | None
    marker: str | None

    def lines(self):
        """A shell block's lines, each as its words and operators, without comments."""
        for line in self.code.replace("\\\n", " ").splitlines():
            lexer = shlex.shlex(line, posix=True, punctuation_chars=_OPERATORS)
            lexer.whitespace_split = True
            if words := list(lexer):
                yield words

    def commands(self):
        """Its simple commands, without the keywords and assignments before them."""
        for line in self.lines():
            for operator, group in groupby(line, is_operator):
                words = [] if operator else list(group)
                while words and re.fullmatch(r"do|then|time|\w+=.*", words[0]):
                    del words[0]
                if words:
                    yield words


def is_operator(word):
    return bool(word) and set(word) <= set(_OPERATORS)


def blocks_of(text, name):
    blocks = []
    for before, token in pairwise([None, *MarkdownIt().parse(text)]):
        if token.type in ("fence", "code_block"):
            marker = before and before.type == "html_block" and _MARKER.fullmatch(before.content.strip())
            title = _TITLE.search(token.info)
            place, language = f"{name}:{token.map[0] + 1}", token.info.partition(" ")[0]
            blocks.append(Block(place, language, token.content, title and title[1], marker[1] if marker else None))
    return blocks
