import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STANDARD_TERMS = {
    r"figures?": "metric or result",
    r"stand-ins?": "mock",
    r"pass(es|ed)? over": "ignore or skip",
    r"(holds?|held) (\w+ ){0,4}against": "check against",
    r"proves? \w+ whole": "verify",
    r"mend(s|ed)?": "fix",
    r"refus(e|es|ed|al|als)": "reject",
    r"rungs?": "variant",
    r"ledgers?": "result writer",
}


def prose(page):
    """The page without code, which may quote other programs."""
    return re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_use_standard_terms(page):
    text = " ".join(prose(page).split())

    found = {
        match[0]: f"write {term}"
        for pattern, term in STANDARD_TERMS.items()
        if (match := re.search(rf"\b{pattern}\b", text, re.IGNORECASE))
    }

    assert found == {}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_in_the_docs_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no heading for #{anchor}"
