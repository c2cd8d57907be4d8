"""The manual's links lead somewhere, and its reference is complete."""

import re

from manual.pages import PAGES, page

# Only the server calls these, for indexes and triggers, though with the user's rights.
PLUMBING = {"tippy.handler", "tippy.doc_keys_within", "tippy.doc_keep_unique", "tippy.view_row_hash"}


def anchors(path):
    headings = re.findall(r"^#+ (.*)$", re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for path in PAGES:
        for target, anchor in re.findall(r"]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", path.read_text()):
            linked = path.parent / target if target else path
            if not linked.exists() or (anchor and anchor not in anchors(linked)):
                broken.append(f"{path.name}: {target}#{anchor}")
    assert broken == []
    assert [path.name for path in PAGES[1:] if f"(docs/{path.name})" not in PAGES[0].read_text()] == []


def test_the_reference_has_every_public_name(db):
    names = db.column(
        """SELECT name FROM pg_settings WHERE name LIKE 'tippy.%'
           UNION SELECT oid::regclass::text FROM pg_class WHERE relnamespace = 'tippy'::regnamespace AND relkind = 'v'
           UNION SELECT 'tippy.' || proname FROM pg_proc
                 WHERE pronamespace = 'tippy'::regnamespace AND obj_description(oid) !~ '^(internal:|the rows of)'"""
    )
    reference = page("reference").read_text() + page("document-functions").read_text().replace("`doc_", "`tippy.doc_")
    assert len(names) > 50
    assert [name for name in set(names) - PLUMBING if not re.search(rf"`{re.escape(name)}\b", reference)] == []
