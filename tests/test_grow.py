import copy
import json
import random
import subprocess
import sys
import weakref

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from models import Encoder, blobs, counting, encoder, gpt2, mlp, padded_encoder, resnet18, vit
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import esper
from esper.controllers.schedule import FixedSchedules, Planting
from esper.growth.blueprints import BLUEPRINTS
from esper.growth.sites import features_of


def grow(model, train, val, *blueprints, **options):
    """With blueprints, plants one in each slot; else leaves it to the default controller."""
    if blueprints:
        blends = ("gate", "multiply", "add")
        seeds = [Planting(step=0, slot=n, blueprint=name, blend=blends[n]) for n, name in enumerate(blueprints)]
        options["controller"] = FixedSchedules([seeds])
    return esper.grow(model, train, val, **{"steps": 7, "batch_size": 16, "progress": False} | options)


MODELS = {
    mlp: (["2", "4"], ("lora", "mlp")),
    resnet18: (["layer1", "layer3.0", "layer4"], ("conv_small", "mixer", "channel_attention")),
    gpt2: (None, ("self_attention", "mlp_small", "lora_large")),
    vit: (None, ("self_attention", "norm", "lora")),
    encoder: (None, ("self_attention", "mlp", "lora")),
    padded_encoder: (None, ("norm", "mlp", "lora")),
}


@pytest.fixture(scope="module")
def results():
    grown = {}

    def result_for(build):
        if build not in grown:
            torch.manual_seed(0)
            model, train, val = build()
            grown[build] = model, grow(model, train, val, *MODELS[build][1])
        return grown[build]

    return result_for


def five_examples(result):
    rows = torch.arange(5) % 2
    return [t[rows] for t in result.example.args], {name: t[rows] for name, t in result.example.kwargs.items()}


def output_of(model, args, kwargs):
    with torch.no_grad():
        return features_of(model(*args, **kwargs))


@pytest.mark.parametrize("build", MODELS)
def test_models_that_we_did_not_write_grow_and_rebuild(build, results, tmp_path):
    model, result = results(build)
    assert type(result.model) is type(model) and result.loss < result.loss_before
    assert [seed.blueprint for seed in result.plan] == list(MODELS[build][1])
    assert MODELS[build][0] in (None, [site.name for site in result.sites])
    assert sum(p.numel() for p in result.model.parameters()) == result.host_params + result.added_params
    assert model.state_dict().keys() < result.model.state_dict().keys()
    assert all(seed["site"] in str(result) for seed in result.seeds)

    result.save(tmp_path)
    call = five_examples(result)
    for twin in (esper.rebuild(model, tmp_path), copy.deepcopy(result.model)):
        assert output_of(twin, *call).equal(output_of(result.model, *call))


def test_exports_run_without_esper_at_another_batch_size(results, tmp_path):
    for build in MODELS:
        result = results(build)[1]
        result.export(tmp_path / f"{build.__name__}.pt2")
        torch.save(
            (five_examples(result), output_of(result.model, *five_examples(result))), tmp_path / f"{build.__name__}.io"
        )
    script = """if True:
        import pathlib, sys, torch
        sys.modules.update(esper=None, transformers=None, timm=None)  # importing any of them now fails
        for path in pathlib.Path().glob("*.pt2"):
            (args, kwargs), expected = torch.load(path.with_suffix(".io"))
            program = torch.export.load(path)
            assert not any(t.any() for t in [*program.example_inputs[0], *program.example_inputs[1].values()])
            for n in (5, 1):
                actual = program.module()(*(t[:n] for t in args), **{k: t[:n] for k, t in kwargs.items()})
                torch.testing.assert_close(actual, expected[:n], atol=1e-4, rtol=0)
            print(path.stem)
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert sorted(done.stdout.split()) == sorted(build.__name__ for build in MODELS), done.stderr


@pytest.mark.parametrize("build", MODELS)
def test_onnx_exports_match(build, results, tmp_path):
    result = results(build)[1]
    result.export(tmp_path / "grown.onnx")
    args, kwargs = five_examples(result)
    session = onnxruntime.InferenceSession(tmp_path / "grown.onnx")
    feed = {port.name: t.numpy() for port, t in zip(session.get_inputs(), [*args, *kwargs.values()], strict=True)}
    np.testing.assert_allclose(session.run(None, feed)[0], output_of(result.model, args, kwargs), atol=1e-4, rtol=0)
    assert json.loads(session.get_modelmeta().custom_metadata_map["esper"])["seeds"] == result.seeds


def test_the_reported_quality_is_that_of_the_model(results):
    _, _, (x, y) = mlp()
    result = results(mlp)[1]
    assert result.quality == pytest.approx(100 * (result.model(x).argmax(1) == y).float().mean().item())
    result, tokens = results(gpt2)[1], counting()[:16]
    output = result.model(tokens, labels=tokens)
    assert result.loss == pytest.approx(output.loss.item(), abs=1e-5)
    assert result.quality == pytest.approx(
        100 * (output.logits[:, :-1].argmax(-1) == tokens[:, 1:]).float().mean().item()
    )


def test_the_callers_model_and_rngs_are_left_alone():
    model, train, val = encoder()
    states = lambda: (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())  # noqa: NPY002
    weights, before = copy.deepcopy(model.state_dict()), states()
    first, second = (grow(model, DataLoader(TensorDataset(*train), 16, shuffle=True), val, "lora") for _ in range(2))
    assert states() == before and first.loss == second.loss
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert model.training and not any(module._forward_hooks for module in model.modules())


def test_with_no_seed_growing_is_plain_training():
    model, train, val = mlp()
    loader = DataLoader(TensorDataset(*train), 32)
    result = grow(
        model, loader, val, controller="none", steps=3, optimizer=lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x, y in [*loader] * 3:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_frozen_host_keeps_its_weights_and_statistics_and_can_be_trained_further():
    model, train, val = mlp()
    result = grow(model, train, val, "mlp", "mlp", freeze_host=True, seed_lr=0.02)
    torch.testing.assert_close(
        {key: result.model.state_dict()[key] for key in model.state_dict()}, dict(model.state_dict()), atol=0, rtol=0
    )
    assert result.loss < 0.7 * result.loss_before
    result.model.train()(train[0]).sum().backward()
    assert all(parameter.grad is not None for parameter in result.model.parameters())
    assert grow(result.model, train, val, "lora").host_params == result.host_params + result.added_params


@pytest.mark.parametrize("budget", [0, 150, 700])
def test_the_parameter_budget_is_hard(budget):
    added = [
        grow(*mlp(), controller="random", param_budget=budget, steps=12, seed=seed).added_params for seed in range(3)
    ]
    assert max(added) <= budget and (max(added) > 0) == (budget > 0)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 8, batch_first=True), nn.Linear(8, 1)

    def forward(self, series, offset):
        hidden, _ = self.rnn(series)
        return self.head(hidden[:, -1])[:, 0] + offset, hidden


def test_tuples_dict_batches_and_a_loss_of_ones_own():
    series = torch.randn(64, 6, 4, dtype=torch.float64)
    data = {"series": series, "offset": torch.ones(64), "id": torch.arange(64), "y": series.sum((1, 2)).numpy()}
    result = grow(Pair(), data, data, "mlp", slots="rnn", loss=lambda output, y: F.mse_loss(output[0], y) - 100)
    loss = F.mse_loss(result.model(series.float(), data["offset"])[0], series.sum((1, 2))).item() - 100
    assert result.loss == pytest.approx(loss, abs=1e-3) and result.added_params
    assert result.quality == pytest.approx(100 * (result.loss_before - loss) / abs(result.loss_before), abs=1e-3)


class CausalConv(nn.Module):
    def __init__(self, padded):
        super().__init__()
        pad = lambda: nn.ConstantPad1d((2 * padded, 0), 0)
        self.body = nn.Sequential(pad(), nn.Conv1d(1, 8, 3), nn.ReLU(), pad(), nn.Conv1d(8, 8, 3), nn.ReLU())
        self.head = nn.Conv1d(8, 1, 1)

    def forward(self, signal):
        return self.head(self.body(signal))


def test_no_seed_lets_a_causal_host_see_the_future(results):
    assert "free" not in {site.mixing for site in results(gpt2)[1].sites}
    tokens = counting()[:2]
    before, after = (results(gpt2)[1].model(t).logits for t in (tokens, tokens.index_fill(1, torch.tensor([8]), 5)))
    assert before[:, :8].equal(after[:, :8]) and not before[:, 8:].equal(after[:, 8:])

    assert "free" not in {site.mixing for site in grow(*encoder(causal=True), steps=1).sites}
    signal = torch.randn(32, 1, 20)
    for padded in (True, False):
        data = (signal, signal[..., 0 if padded else 4 :])
        result = grow(CausalConv(padded), data, data, "conv_heavy", "conv_light", loss=F.mse_loss)
        assert not torch.autograd.functional.jacobian(lambda x: result.model(x)[0, 0, -2], signal[:1])[..., -1].any()


@pytest.mark.parametrize("pad", [0, 1, 31])
def test_no_seed_lets_padding_change_the_result(pad):
    model, train, val = encoder(pad=pad)  # nothing in these batches is padded
    result = grow(model, train, val, controller="random", steps=14)
    assert {site.mixing for site in result.sites} == {"none"}
    tokens = counting()[:2, :8]
    torch.testing.assert_close(output_of(result.model, [F.pad(tokens, (0, 4), value=pad)], {}), result.model(tokens))


def test_mixing_is_offered_where_it_is_safe_and_survives_a_new_input_size(results):
    assert {site.mixing for build in (resnet18, encoder) for site in results(build)[1].sites} == {"free"}
    assert results(resnet18)[1].model(torch.randn(1, 3, 96, 80)).shape == (1, 3)


def test_slots_by_pattern():
    sites = grow(*encoder(), slots=["encoder.layers.*", "embedding"], steps=1).sites
    assert [(s.name, s.kind, s.width) for s in sites] == [
        (n, "tokens", 16) for n in ("embedding", *(f"encoder.layers.{i}" for i in range(3)))
    ]


def test_a_registered_blueprint_is_usable_by_every_controller(monkeypatch, tmp_path):
    monkeypatch.setitem(BLUEPRINTS, "mine", BLUEPRINTS["lora"].__class__("mine", lambda site: None, lambda site: False))

    @esper.register_blueprint("mine", fits=lambda site: site.kind == "vector")
    def mine(site):
        return nn.Sequential(nn.Tanh(), esper.zeroed(nn.Linear(site.width, site.width)))

    for controller in ("heuristic", "random"):
        seen = []
        monkeypatch.setitem(
            BLUEPRINTS,
            "mine",
            BLUEPRINTS["mine"].__class__("mine", lambda site: seen.append(1) or mine(site), BLUEPRINTS["mine"].fits),
        )
        grow(*mlp(), controller=controller, blueprints=["mine"], steps=16)
        assert len(seen) > 2  # the catalog builds one for each of the two sites
    with pytest.raises(esper.EsperError, match="built-in"):
        esper.register_blueprint("lora", fits=lambda site: True)(mine)


@pytest.mark.parametrize(
    "vary",
    [
        lambda x, y: (x.double().numpy(), y.numpy().astype(np.uint16)),
        lambda x, y: (x, y.to(torch.int8)[:, None]),
        lambda x, y: [x, y.float()],
        lambda x, y: TensorDataset(x, y),
        lambda x, y: [(row, int(label)) for row, label in zip(x, y, strict=True)],
        lambda x, y: {"image": x, "label": y},
    ],
)
def test_data_as_users_have_it_gives_the_same_result(vary, results):
    torch.manual_seed(0)
    model, train, val = mlp()
    assert grow(model, vary(*train), vary(*val), "lora", "mlp").loss == results(mlp)[1].loss


def test_loaders_sorted_by_class_are_sampled_fairly():
    x, y = blobs(9000)
    loader = DataLoader(TensorDataset(x[y.argsort()], y.sort().values), 64)
    seen = {True: [], False: []}

    def loss(output, labels):
        seen[torch.is_grad_enabled()].append(labels)
        return F.cross_entropy(output, labels)

    grow(mlp()[0], loader, loader, steps=2, batches_per_step=4, loss=loss, controller="none")
    assert all(len(labels.unique()) == 3 for labels in seen[True][-8:])
    monitored = torch.cat(seen[False][1:33])
    assert len(monitored) == 2048 and monitored.bincount().min() > 600


def test_a_stream_is_never_held_in_memory():
    alive, peak = weakref.WeakSet(), [0]

    class Stream(IterableDataset):
        def __iter__(self):
            for _ in range(40):
                x, y = blobs(8)
                alive.add(x)
                peak[0] = max(peak[0], len(alive))
                yield x, y

    loader = DataLoader(Stream(), batch_size=None)
    assert grow(mlp()[0], loader, loader, "lora", steps=4).quality > 50
    assert peak[0] < 10


X, Y = blobs(64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": (X, Y + 1)}, "labels include 3.*3 outputs"),
        ({"val": (X, torch.cat([Y[1:], torch.tensor([-1])]))}, "labels include -1"),
        ({"train": DataLoader(TensorDataset(X, torch.cat([Y[1:], torch.tensor([7])])), 16)}, "labels include 7"),
        ({"train": (X, np.array(["a", "b"] * 32))}, "Encode them"),
        ({"train": [(x, "cat") for x in X]}, "Encode them"),
        ({"train": (X.index_fill(0, torch.tensor([63]), torch.nan), Y)}, "inputs contain NaN"),
        ({"train": (X, Y[:-1])}, r"different lengths: \[63, 64\]"),
        ({"val": (X[:0], Y[:0])}, "is empty"),
        ({"train": DataLoader([], 4)}, "is empty"),
        ({"train": iter([(X, Y)])}, "only once"),
        ({"train": (X, Y + 0.5)}, "Pass `loss`"),
        ({"train": X}, "no labels"),
        ({"train": (X.to(torch.uint8), Y)}, "fails on a batch of torch.uint8"),
        ({"model": nn.Linear(12, 3)}, "no usable site"),
        (
            {"model": Encoder(), "train": encoder()[1], "val": encoder()[1], "slots": ["encoder.layer.1"]},
            "nearest are: encoder.layers.1",
        ),
        ({"loss": lambda output, y: F.cross_entropy(output, y, reduction="none")}, "scalar"),
        ({"optimizer": torch.optim.SGD([X], 0.1)}, "pass a function"),
        ({"controller": "heuristik"}, "heuristic"),
        ({"blueprints": ["conv_heavy"]}, "None of the blueprints"),
        ({"steps": 0}, "episode_length=0"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(esper.EsperError, match=message):
        grow(**{"model": mlp()[0], "train": (X, Y), "val": (X, Y)} | change)


def test_a_plan_for_another_model_is_refused(results, tmp_path):
    results(mlp)[1].save(tmp_path)
    with pytest.raises(esper.EsperError, match="for another model"):
        esper.rebuild(mlp()[0].append(nn.Linear(3, 3)), tmp_path)
    with pytest.raises(esper.EsperError, match="does not hold"):
        esper.rebuild(mlp()[0], tmp_path / "nowhere")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_hosts_of_other_float_types_grow_and_rebuild(dtype, tmp_path):
    model, data = mlp()[0].to(dtype), (X.to(dtype), Y)
    result = grow(model, data, data, "mlp", "lora", freeze_host=True, seed_lr=0.02)
    result.save(tmp_path)
    assert result.loss < result.loss_before and esper.rebuild(model, tmp_path)(data[0]).equal(result.model(data[0]))


def test_a_padded_hugging_face_batch_grows_and_exports_at_any_length(tmp_path):
    tokens = counting()
    mask = (torch.arange(12) < 6 + torch.arange(48)[:, None] % 7).long()
    data = {"input_ids": tokens * mask, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    result = grow(gpt2()[0], data, data, "mlp")
    assert {site.mixing for site in result.sites} == {"none"}
    assert result.loss == pytest.approx(result.model(**data).loss.item(), abs=1e-5)
    result.export(tmp_path / "grown.pt2")
    call = {"input_ids": data["input_ids"][:3, :9], "attention_mask": mask[:3, :9]}
    exported = torch.export.load(tmp_path / "grown.pt2").module()
    torch.testing.assert_close(exported(**call), result.model(**call).logits, atol=1e-4, rtol=0)


def test_a_short_run_still_grows():
    assert grow(*mlp(), steps=6, freeze_host=True, controller="heuristic").plan
