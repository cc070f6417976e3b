import re
import runpy

import pytest

import megatron_pp
from megatron_pp.config.schema.keys import walk
from tests.helpers import ROOT

DOCS = ROOT / "docs"
REFERENCE = DOCS / "reference"


def test_the_config_reference_is_current():
    rendered = runpy.run_path(ROOT / "scripts" / "config_reference.py")["render"]()
    assert (REFERENCE / "config.md").read_text() == rendered, "run scripts/config_reference.py"


def test_every_public_name_is_listed():
    page = (REFERENCE / "api.md").read_text()
    assert [name for name in megatron_pp.__all__ if f"`{name}`" not in page] == []


def test_the_table_of_megatron_flags_names_real_keys():
    named = set(re.findall(r"`(\w+_cfg\.[\w.]+)`", (DOCS / "coming_from_megatron_lm.md").read_text()))
    assert len(named) > 50 and named - {key.name for key in walk(megatron_pp.Experiment)} == set()


@pytest.mark.parametrize("page", ["api.md", "lora.md", "monitoring.md"])
def test_the_examples_run_and_their_assertions_hold(page):
    example = re.search(r"```python\n(.*?)```", (REFERENCE / page).read_text(), re.DOTALL)[1]
    assert "assert " in example
    exec(example, {})


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{page.name}: {file}#{anchor}"
