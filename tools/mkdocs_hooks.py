"""Adds the README, the changelog and the generated reference to the site, and links names to their entries."""

import logging
import posixpath
import re
from pathlib import Path

import reference
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
FROM_ROOT = {"index.md": "README.md", "changelog.md": "CHANGELOG.md"}
# How the manual's sentences name an object of each class.
INSTANCES = {"engine": "Engine", "run": "Run", "dag": "DAG", "ti": "TaskInstance"}
# Blocks of code and headings come first, so that nothing inside them is taken for a link or a name.
PIECES = re.compile(r"^```.*?^```|^#[^\n]*|(!?\[[^\]]*\])\(([^)\s]*)\)|`([^`]+)`", re.DOTALL | re.MULTILINE)
log = logging.getLogger("mkdocs.hooks")


def on_config(config):
    """A guide that the navigation does not list goes at the end of the guides."""
    guides = next(part["Guides"] for part in config.nav if "Guides" in part)
    found = sorted(f"guides/{path.name}" for path in (ROOT / "docs/guides").glob("*.md"))
    guides += [path for path in found if repr(path) not in repr(guides)]
    next(part["Reference"] for part in config.nav if "Reference" in part)[1:1] = reference.pages()


def on_files(files, config):
    added = {page: (ROOT / source).read_text() for page, source in FROM_ROOT.items()} | reference.pages()
    for page, text in added.items():
        files.append(File.generated(config, page, content=text))


def on_page_markdown(markdown, page, config, files):
    here = page.file.src_uri
    folder = posixpath.dirname(FROM_ROOT.get(here, f"docs/{here}"))
    in_site = {source: name for name, source in FROM_ROOT.items()}
    in_site |= {f"docs/{file.src_uri}": file.src_uri for file in files if file.inclusion.is_included()}

    def link(text, target):
        return f"{text}({posixpath.relpath(target, posixpath.dirname(here) or '.')})"

    def replace(match):
        text, target, code = match.groups()
        if code:
            entry = entry_for(code)
            return link(f"[{match[0]}]", entry) if entry else match[0]
        if not target or re.match(r"#|https?:", target):
            return match[0]
        path, mark, anchor = target.partition("#")
        path = posixpath.normpath(posixpath.join(folder, path))
        if path in in_site:
            return link(text, in_site[path] + mark + anchor)
        if not (ROOT / path).exists():
            log.warning("%s links to %s, which does not exist.", here, target)
        # The site may be served apart from the repository.
        return f"`{path}`" if path in text else f"{text.strip('[]')} (`{path}`)"

    return PIECES.sub(replace, markdown)


def entry_for(code):
    anchors = reference.anchors()
    if code.startswith("aioflow "):
        words = code.split()
        return anchors.get(" ".join(words[:3])) or anchors.get(" ".join(words[:2]))
    found = re.fullmatch(r"(?:await )?(@?)(?:aioflow\.(?:\w+\.)*)?([\w.]+)(\(.*\))?", code, re.DOTALL)
    if not found:
        return None
    decorator, name, call = found.groups()
    owner, dot, method = name.partition(".")
    # A bare word such as `result` or `task` is more often an argument.
    if name.isalpha() and name.islower() and not (decorator or call):
        return None
    return anchors.get(f"{INSTANCES.get(owner, owner)}.{method}" if dot else name) or (decorator and anchors.get(owner))
