"""The model that is saved, loaded or compiled is the one that was scored."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import assert_equal, grow
from models import Encoder, counting, gpt2, mlp
from torch import nn

import esper

VERSION_1 = Path(__file__).parent / "fixtures" / "saved_v1"
X = mlp()[2][0][:4]


@pytest.fixture(scope="module")
def result():
    return grow(*mlp(), "lora", "mlp")


def test_format_1_folders_give_their_old_outputs(tmp_path):
    once = esper.rebuild(mlp()[0], VERSION_1 / "mlp")
    outputs = {
        "mlp": once(X),
        "twice": esper.rebuild(once, VERSION_1 / "twice")(X),
        "wrapped": esper.rebuild(nn.DataParallel(mlp()[0]), VERSION_1 / "wrapped")(X),
        "encoder": esper.rebuild(Encoder(), VERSION_1 / "encoder")(counting()[:4]),
    }
    torch.testing.assert_close(outputs, safetensors.torch.load_file(VERSION_1 / "outputs.safetensors"))
    with pytest.raises(esper.EsperError, match="grown twice"):
        esper.rebuild(mlp()[0], VERSION_1 / "twice")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"width": 16', '"width": -4'),
        ('"width": 16', '"width": 1600000000'),
        ('"lora"', '"conv_small"'),
        ('"2"', '"9"'),
    ],
)
def test_an_impossible_plan_is_refused(old, new, tmp_path):
    folder = Path(shutil.copytree(VERSION_1 / "mlp", tmp_path / "saved"))
    (folder / "plan.json").write_text((folder / "plan.json").read_text().replace(old, new))
    with pytest.raises(esper.EsperError, match=r"impossible|no module named"):
        esper.rebuild(mlp()[0], folder)


def test_weights_that_are_damaged_or_anothers_are_refused(result, tmp_path):
    grow(*mlp(), "lora", "mlp", seed=1).save(tmp_path / "other")
    result.save(tmp_path)
    with pytest.raises(esper.EsperError, match="for another model"):
        esper.rebuild(mlp()[0].append(nn.Linear(3, 3)), tmp_path)
    weights = tmp_path / "weights.safetensors"
    for content in ((tmp_path / "other" / weights.name).read_bytes(), weights.read_bytes()[:-800] + bytes(800)):
        weights.write_bytes(content)
        with pytest.raises(esper.EsperError, match="different saves, or one is damaged"):
            esper.rebuild(mlp()[0], tmp_path)
    torch.save(nn.Linear(1, 1), tmp_path / "pickled.pt")
    for path, message in (("nowhere", "does not hold"), ("pickled.pt", "never loaded")):
        with pytest.raises(esper.EsperError, match=message):
            esper.rebuild(mlp()[0], tmp_path / path)


def test_a_plan_that_an_editor_saved_again_still_loads(result, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    result.save("~/grown")
    plan = tmp_path / "grown" / "plan.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()), indent=4), "utf-8-sig", newline="\r\n")
    assert_equal(esper.rebuild(mlp()[0], "~/grown")(X), result.model(X))


def test_a_model_grown_twice_rebuilds_from_the_original_class_or_the_first_growth(result, tmp_path):
    twice = grow(result.model, *mlp()[1:], "mlp_small")
    assert twice.host_params == result.host_params + result.added_params and twice.sites == result.sites
    twice.save(tmp_path)
    for base in (mlp()[0], result.model):
        assert_equal(esper.rebuild(base, tmp_path)(X), twice.model(X))


def test_any_state_dict_of_a_grown_model_rebuilds_inside_any_wrapper(result, tmp_path):
    torch.save(nn.DataParallel(nn.Sequential(result.model, nn.Tanh())).state_dict(), tmp_path / "state.pt")
    assert_equal(esper.rebuild(nn.Sequential(mlp()[0], nn.Tanh()), tmp_path / "state.pt")(X), result.model(X).tanh())


def test_save_pretrained_is_refused_only_with_seeds(tmp_path):
    model = grow(*gpt2(), "mlp", steps=3).model
    for each in (model, model.transformer, copy.deepcopy(model)):
        with pytest.raises(esper.EsperError, match="without its seeds"):
            each.save_pretrained(tmp_path)
    grow(*gpt2(), steps=1).model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists()


class LoopsOverChildren(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        for number, layer in enumerate(layers):
            self.add_module(f"layer{number}", layer)

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x


@pytest.mark.parametrize("slot", ["layer0", "layer1"])
def test_a_forward_that_loops_over_its_children_does_not_run_a_seed_as_a_layer(slot, tmp_path):
    model, train, val = mlp()
    model = LoopsOverChildren(LoopsOverChildren(*model[:3]), nn.Sequential(), *model[3:])
    result = grow(model, train, val, "mlp", slots=slot)
    assert result.loss == pytest.approx(result.rows[result.step]["loss"], abs=1e-6) and result.plan
    result.save(tmp_path)
    assert_equal(esper.rebuild(model, tmp_path)(X), result.model(X))


def test_a_compiled_grown_model_does_not_reuse_the_code_of_an_ungrown_one(result):
    for model in (LoopsOverChildren(mlp()[0].eval()), LoopsOverChildren(result.model)):
        assert_equal(torch.compile(model, backend="eager")(X), model(X))
