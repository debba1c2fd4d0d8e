"""Sphinx's settings for the manual. `make docs` builds it, and fails on any warning.

The sources are read from the repository's root, so that a link works on the site exactly as it does
in a repository viewer. The README is the home page, and its Manual section is the navigation.
"""

import inspect
import re
import shutil
import sys
from pathlib import Path

from sphinx.util import logging

sys.path.insert(0, str(Path(__file__).parents[1]))

project = html_title = "gpusample"
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "tests/virtual_gpu/README.md"]
exclude_patterns = [".*", "data", "reports", "site"]  # large, and not worth searching
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
highlight_language = "none"
myst_heading_anchors = 4

default_role = "literal"  # docstrings put code between single backticks
add_module_names = False
autodoc_default_options = {"members": True, "undoc-members": True, "inherited-members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "groupwise"
autodoc_typehints = "none"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

logger = logging.getLogger(__name__)


def add_navigation(app, page, source):
    """Give the README a table of contents for each group of pages that it lists."""
    if page != root_doc:
        return
    manual = source[0].partition("\n## Manual\n")[2]
    for group in manual.split("\n### ")[1:]:
        title = group.partition("\n")[0]
        pages = re.findall(r"^\| \[(.*?)\]\((.*?)\.md\)", group, re.M)
        entries = "\n".join(f"{label} <{path}>" for label, path in pages)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {title}\n\n{entries}\n```\n"


def skip_member(app, what, name, member, skip, options):
    """Leave out what a class inherits from torch or PyG, and fields, which its docstring lists."""
    if what == "module":
        return None
    code = member.fget if isinstance(member, property) else getattr(member, "func", member)
    is_ours = inspect.isfunction(code) and code.__module__.startswith("gpusample")
    return None if is_ours else True


def require_docstring(app, what, name, member, options, lines):
    """Warn of a public name that has no docstring."""
    text = "".join(lines).strip()
    is_dataclass_signature = text.startswith(name.rpartition(".")[2] + "(")
    if not text or is_dataclass_signature:
        logger.warning("%s is public and has no docstring", name)


def mark_indented_blocks(app, what, name, member, options, lines):
    """Mark up a docstring's indented blocks: a list of fields after a colon, and otherwise code."""
    paragraphs = "\n".join(lines).split("\n\n")
    for index in range(1, len(paragraphs)):
        before, block = paragraphs[index - 1 : index + 1]
        if not block.startswith("    "):
            continue
        if before.endswith(":"):
            paragraphs[index] = re.sub(r"^    (\w[\w, ]*):", r"  - `\1`:", block, flags=re.M)
            paragraphs[index] = paragraphs[index].replace("\n        ", "\n    ")
        elif not re.match(r"\w+:\n|\.\. code-block", before):
            paragraphs[index] = f".. code-block:: python\n\n{block}"
    lines[:] = "\n\n".join(paragraphs).split("\n")


def copy_home_page(app, error):
    if error is None:
        shutil.copyfile(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("autodoc-skip-member", skip_member)
    app.connect("autodoc-process-docstring", require_docstring, priority=100)
    app.connect("autodoc-process-docstring", mark_indented_blocks, priority=200)  # before Napoleon
    app.connect("build-finished", copy_home_page)
