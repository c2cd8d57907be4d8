"""Read the manual."""

import re
import textwrap

from harness import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page, *languages):
    """The language and the text of each example in one of these languages, in order."""
    found = re.findall(r"^( *)```(\w*)\n(.*?)^\1```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(text)) for _, language, text in found if language in languages]


def page(name):
    return next(path for path in PAGES if path.stem == name)
