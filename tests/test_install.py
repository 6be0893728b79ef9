"""Esper as others install it: in a new environment, outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
GROW = """if True:
    import esper, torch
    assert "site-packages" in esper.__file__
    data = torch.randn(64, 4), torch.randint(2, (64,))
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    print(esper.grow(model, data, data, steps=4, controller="tamiyo"))
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_esper_runs_grows_and_composes_a_users_yaml(tmp_path, source):
    def call(*line):
        return subprocess.run(list(map(str, line)), cwd=tmp_path, capture_output=True, text=True)

    python = tmp_path / "env/bin/python"
    call(sys.executable, "-m", "venv", "--without-pip", "env").check_returncode()
    # The dependencies are borrowed from this environment, less Esper itself and the Hydra plugins.
    (packages,), borrowed = tmp_path.glob("env/lib/*/site-packages"), tmp_path / "borrowed"
    borrowed.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "esper" not in path.name and path.name != "hydra_plugins":
            (borrowed / path.name).symlink_to(path)
    (packages / "borrowed.pth").write_text(str(borrowed))

    if source == "wheel":
        call(python, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ROOT).check_returncode()
    elif not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs a git checkout")
    target = next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}")
    call(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", target).check_returncode()

    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/mine.yaml").write_text("# @package _global_\ndefaults:\n  - override /slots: one\n")
    done = call(python, "-m", "esper.run", "--config-dir", "mine", "experiment=mine", "debug=smoke")
    assert done.returncode == 0 and "Slots at block2;" in done.stdout, done.stderr
    assert "Validation accuracy" in (done := call(python, "-c", GROW)).stdout, done.stderr
    assert 'pip install ".[joblib]"' in call(python, "-m", "esper.run", "-m", "hydra/launcher=cores").stderr
