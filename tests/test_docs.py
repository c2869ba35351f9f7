import re
from pathlib import Path

import pytest

from dynorig.checks.findings import check
from dynorig.config.load import load_plan
from scripts.command_reference import with_current_table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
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


def test_the_table_of_commands_matches_the_cli():
    page = (ROOT / "docs/commands.md").read_text()

    assert page == with_current_table(page), "Run `python -m scripts.command_reference`."


def test_the_documented_recipe_accepts_the_example_graph(tmp_path):
    recipe = re.search(r"```yaml\n(# team\.yaml.*?)```", (ROOT / "docs/graphs.md").read_text(), re.DOTALL)[1]
    (tmp_path / "team.yaml").write_text(recipe)
    (tmp_path / "deploy.yaml").write_text((ROOT / "docs/example-graph.yaml").read_text())

    plan = load_plan(str(tmp_path / "team.yaml"))

    assert plan.gpus == 2
    assert [problem for problem in check(plan).problems if not problem.warning] == []
