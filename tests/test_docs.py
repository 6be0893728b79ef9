"""The Python examples in the docs run as written."""

import re
from pathlib import Path

import pytest

from esper.growth.blueprints import BLUEPRINTS

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["docs/your-own-model.md", "docs/scaling.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    registered, scope = dict(BLUEPRINTS), {}
    blocks = [block for block in examples(page) if "distilgpt2" not in block]
    assert blocks
    try:
        for block in blocks:
            exec(block, scope)
    finally:
        BLUEPRINTS.clear()
        BLUEPRINTS.update(registered)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/usr/share/games/fortunes/science").exists(), reason="needs Debian's fortunes")
def test_adapters_on_a_frozen_distilgpt2_lower_the_held_out_loss():
    (block,) = (block for block in examples("docs/your-own-model.md") if "distilgpt2" in block)
    exec(block, scope := {})
    assert scope["after"] < scope["before"] - 0.05 and scope["result"].added_params <= 300_000


def test_every_link_in_the_docs_leads_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
