"""An MkDocs hook: what a page links to outside docs/ joins the site under repository/, so the link works there too."""

import posixpath
import re
from pathlib import Path
from urllib.parse import quote, unquote

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
LINK_TARGET = re.compile(r"(?<=\]\()[^\s#:)]+")
SHOWN_AS_CODE = {".cff", ".py", ".toml", ".yml"}


def on_files(files, config):
    pages = [(file, Path(file.abs_src_path).resolve()) for file in files.documentation_pages()]

    def relinked(text, page, source):
        def replace(link):
            target = (source.parent / unquote(link[0])).resolve()
            if not (target.is_relative_to(ROOT) and target.exists()):
                return link[0]  # for MkDocs to report
            if (target / "README.md").is_file():
                target /= "README.md"
            return quote(posixpath.relpath(publish(target), posixpath.dirname(page.src_uri) or "."))

        return LINK_TARGET.sub(replace, text)

    def publish(path):
        if path.is_relative_to(DOCS) and path.suffix not in SHOWN_AS_CODE:
            return path.relative_to(DOCS).as_posix()
        made = _page_for(path)
        uri = f"repository/{path.relative_to(ROOT).as_posix()}{'.md' if made else ''}"
        if files.get_file_from_path(uri) is None:
            file = File.generated(config, uri, content=made or path.read_bytes())
            files.append(file)
            if path.suffix == ".md" or path.is_dir():
                pages.append((file, path))
        return uri

    for page, source in pages:  # grows as links are followed
        page.content_string = relinked(page.content_string, page, source)
    return files


def _page_for(path):
    """The page that stands for a folder or a source file. Other files are copied as they are."""
    heading = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        names = sorted(child.name for child in path.iterdir() if not child.name.startswith((".", "__")))
        return heading + "".join(f"- [`{name}`]({quote(f'{path.name}/{name}')})\n" for name in names)
    if path.suffix in SHOWN_AS_CODE:
        return f"{heading}````{path.suffix[1:]}\n{path.read_text(encoding='utf-8')}\n````\n"
    return None
