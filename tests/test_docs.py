"""The Python examples in the docs run as written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import command, read_metrics

import esper
from esper.growth.blueprints import BLUEPRINTS

ROOT = Path(__file__).parents[1]
OLD = "tests/fixtures/examples_v1.md"


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [*(f"docs/{name}.md" for name in ("your-own-model", "your-own-loop", "scaling")), OLD])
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
    assert re.sub(r"\d+", "", block) in [re.sub(r"\d+", "", old) for old in examples(OLD)]  # only its sizes differ
    exec(block, scope := {})
    assert scope["after"] < scope["before"] - 0.05 and scope["result"].added_params <= 300_000


@pytest.mark.slow
def test_the_extensions_work_from_outside_the_package_with_public_names(tmp_path):
    module, script = examples("docs/extending.md")
    assert set(re.findall(r"esper\.(\w+)", module + script)) <= set(esper.__all__)
    (tmp_path / "my_growth.py").write_text(module)
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.startswith("Growth helped") and "tanh_mlp" in done.stdout, done.stdout + done.stderr

    (lines,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    for number, line in enumerate(lines.replace("\\\n", "").splitlines()):
        done = command("run", *shlex.split(line)[3:], "logger=none", f"hydra.run.dir={number}", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert "tanh_mlp" in (tmp_path / "1/summary.json").read_text()
    row = read_metrics(tmp_path / "0")[0]
    assert row["reward/score"] == pytest.approx(row["episode/score"] - 2 * row["episode/seeds_kept"], abs=1e-4)
    assert row["episode/seeds_kept"] > 0


def test_every_link_in_the_docs_leads_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
