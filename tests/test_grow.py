import copy
import json
import random
import subprocess
import sys
import weakref
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import accuracy, assert_equal, grow, keeping_every_seed, planting
from models import Encoder, blobs, counting, encoder, gpt2, mlp, nonlinear, padded_encoder, resnet18, vit
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics.regression import MeanAbsoluteError

import esper
from esper.common.randomness import generator
from esper.growth import hosts
from esper.growth.blueprints import BLUEPRINTS
from esper.growth.grafts import grafts_of
from esper.growth.sites import features_of

MODELS = {
    mlp: (["2", "4"], ("lora", "mlp")),
    resnet18: (["layer1", "layer3.0", "layer4"], ("conv_small", "mixer", "channel_attention")),
    gpt2: (None, ("norm", "mlp_small", "lora_large")),
    vit: (None, ("mlp", "norm", "lora")),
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


@pytest.mark.slow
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
            # A cast asserts the device that it was traced on. A library's own may; a seed's must not.
            asserts = [n.meta["stack_trace"] for n in program.graph.nodes if "assert_tensor" in str(n.target)]
            assert not any("blends.py" in trace for trace in asserts)
            for n in (5, 1):
                actual = program.module()(*(t[:n] for t in args), **{k: t[:n] for k, t in kwargs.items()})
                torch.testing.assert_close(actual, expected[:n], atol=1e-4, rtol=0)
            print(path.stem)
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert sorted(done.stdout.split()) == sorted(build.__name__ for build in MODELS), done.stderr


@pytest.mark.parametrize("build", MODELS)
@pytest.mark.slow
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
    torch.manual_seed(0)
    model, train, val = mlp()
    loader = DataLoader(TensorDataset(*train), 32)
    sgd = lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9)
    result = grow(model, loader, val, controller="none", steps=3, optimizer=sgd, scheduler=CosineAnnealingLR)
    scheduler = CosineAnnealingLR(optimizer := sgd(model.parameters()), 18)
    assert result.step == 3
    for x, y in [*loader] * 3:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("trainable", "trained"), [(None, {"5"}), ("3", {"3", "5"}), (["*.bias"], {"0", "1", "3", "5"})]
)
def test_a_frozen_host_trains_its_head_and_what_is_named(trainable, trained):
    model, train, val = mlp()
    result = grow(model, train, val, "mlp", "mlp", freeze_host=True, trainable=trainable, seed_lr=0.02)
    grown = dict(result.model.named_parameters())
    moved = {name for name, weight in model.named_parameters() if not weight.equal(grown[name])}
    assert {name[0] for name in moved} == trained and result.loss < 0.7 * result.loss_before
    assert {name for name, weight in grown.items() if weight.requires_grad and "seed_" not in name} == moved
    assert result.model[1].running_mean.any() == ("1" in trained)


def test_a_frozen_host_trains_every_head():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.label, self.size = nn.Linear(12, 8), nn.Linear(8, 3), nn.Linear(8, 1)

        def forward(self, x, labels):
            return F.cross_entropy(self.label(hidden := self.body(x)), labels) + self.size(hidden).square().mean()

    class AroundALanguageModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.label, self.size = gpt2()[0], nn.Linear(8, 3), nn.Linear(32, 8)

        def forward(self, tokens):
            return self.label(self.size(self.body(tokens).logits[:, -1]))

    for model, data in ((TwoHeads(), (X, Y)), (AroundALanguageModel(), (counting(), Y[:48]))):
        grown = grow(model, data, data, steps=1, freeze_host=True).model
        assert {name.split(".")[0] for name, each in grown.named_parameters() if each.requires_grad} == {
            "label",
            "size",
        }


def test_a_frozen_transformer_trains_its_whole_classifier_but_not_a_vocabulary():
    config = transformers.DistilBertConfig(vocab_size=32, dim=16, n_layers=2, n_heads=2, hidden_dim=16, num_labels=3)
    data = {"input_ids": counting(), "labels": counting()[:, 0] % 3}
    result = grow(transformers.DistilBertForSequenceClassification(config), data, data, steps=1, freeze_host=True)
    trained = {name.partition(".")[0] for name, weight in result.model.named_parameters() if weight.requires_grad}
    assert trained == {"pre_classifier", "classifier"}
    assert not any(weight.requires_grad for weight in grow(*gpt2(), steps=1, freeze_host=True).model.parameters())


@pytest.mark.parametrize("freeze", [lambda norm: norm.eval(), lambda norm: norm.requires_grad_(False)])
def test_a_batch_norm_that_the_user_froze_keeps_its_statistics(freeze):
    model, train, val = mlp()
    freeze(model[1])
    result = grow(model, train, val)
    assert result.step and not result.model[1].running_mean.any()
    assert grow(mlp()[0].eval(), train, val, steps=2).model[1].running_mean.any()  # as `from_pretrained` leaves it


def test_an_optimizer_on_the_callers_own_weights_keeps_its_rate_for_each_layer():
    model, train, val = mlp()
    groups = [{"params": [*model[0].parameters()], "lr": 0}, {"params": [*model[1:].parameters()]}]
    optimizer, before = torch.optim.Adam(groups, 0.01), copy.deepcopy(model.state_dict())
    for given in (optimizer, lambda _: optimizer):
        grown = grow(model, train, val, steps=2, optimizer=given).model
        assert grown[0].weight.equal(model[0].weight) and not grown[3].weight.equal(model[3].weight)
    assert_equal(model.state_dict(), before)
    assert not optimizer.state


def test_growth_that_helps_is_compared_with_a_twin_that_is_a_run_without_it():
    model, train, val = nonlinear()
    train, rows = DataLoader(TensorDataset(*train), 32, shuffle=True), []
    model.insert(1, nn.Dropout(0.05))
    result = grow(model, train, val, steps=12, controller="heuristic", seed_lr=0.02, on_step=rows.append)
    alone = grow(model, train, val, steps=12, controller="none")
    assert rows == result.history and [row["step"] for row in rows] == [*range(1, 13)]
    assert [row["ungrown_loss"] for row in rows] == [row["loss"] for row in alone.history]
    assert result.ungrown == alone.quality < result.quality - 10 and result.ungrown_loss == alone.loss
    assert result.quality == pytest.approx(accuracy(result.model(val[0]), val[1]))
    assert str(result).startswith(f"Growth helped: validation accuracy {result.quality:.2f} with ")
    assert f"against {alone.quality:.2f} for the same model" in result.verdict
    for seed, graft in zip(result.seeds, grafts_of(result.model).values(), strict=True):
        graft.alpha = 0
        assert seed["contribution"] == pytest.approx(result.quality - accuracy(result.model(val[0]), val[1]))
        assert seed["contribution"] > 1.5 * seed["parameters"] / result.host_params
        graft.alpha = seed["alpha"]


def test_growth_that_does_not_pay_its_rent_returns_the_twin():
    torch.manual_seed(0)
    result = grow(*mlp(), seed_lr=0.02, controller="fixed", rent=1e4)
    assert any(row["seeds"] for row in result.history) and not result.seeds and not grafts_of(result.model)
    assert result.quality == result.ungrown == max(row["ungrown"] for row in result.rows)
    assert str(result).startswith("Growth did not help") and "so the model comes back ungrown" in result.verdict


def test_training_that_only_harms_returns_the_input():
    model, train, val = mlp()
    trained = grow(model, train, val, controller="none").model
    result = grow(trained, (train[0], (train[1] + 1) % 3), val, loss=F.cross_entropy)
    assert result.history[-1]["loss"] > result.loss == result.loss_before and result.step == 0
    assert_equal(result.model.state_dict(), trained.state_dict())
    assert "comes back as it was" in result.verdict


def test_a_seed_whose_removal_does_not_lower_the_score_is_dropped():
    model, train, val = nonlinear()
    result = grow(model, train, val, controller=planting("mlp", "lora"), seed_lr=0.02, steps=9, rent=20, compare=False)
    best = result.rows[result.step]
    assert best["seeds"] == 2 and [seed.blueprint for seed in result.plan] == ["mlp"]
    assert result.quality - 20 * result.added_params / result.host_params >= best["score"] - 1e-3


def root_mean_square(output, target):
    return (output - target).square().mean().sqrt()


@pytest.mark.parametrize("metric", [None, MeanAbsoluteError(), (root_mean_square, "min")])
def test_a_regression_is_reported_in_its_own_units(metric):
    model, (x, _), _ = nonlinear()
    y = 30 * torch.stack([x[:, 0].abs(), x[:, 1]], 1)
    result = grow(model, (x, y), (x[:70], y[:70]), loss=F.mse_loss, metric=metric, seed_lr=0.02)
    output = result.model(x[:70]).detach()
    assert (
        result.loss == pytest.approx(F.mse_loss(output, y[:70]).item(), rel=1e-5) and result.loss < result.loss_before
    )
    if metric is None:
        assert f"validation loss {result.loss:.4g}" in result.verdict
    else:
        expected = (root_mean_square if isinstance(metric, tuple) else F.l1_loss)(output, y[:70]).item()
        assert result.quality == pytest.approx(expected, rel=1e-5) and result.quality < result.quality_before
        assert f"validation {result.metric} {result.quality:.4g}" in result.verdict
        assert isinstance(metric, tuple) or not metric.update_called


def test_an_outlier_outside_the_monitored_rows_is_no_divergence():
    model, train, _ = mlp()
    x, y = blobs(2100)
    x[torch.randperm(2100, generator=generator("rows", "validation"))[-1]] *= 1e6
    result = grow(model, train, (x, y), "mlp")
    assert not result.rollbacks and result.plan
    assert result.loss == pytest.approx(F.cross_entropy(result.model(x), y).item(), rel=1e-4)


def test_a_diverging_host_is_rolled_back():
    result = grow(*nonlinear(), steps=3, optimizer=lambda weights: torch.optim.SGD(weights, 1e4))
    assert result.rollbacks == 3 and result.loss == result.loss_before and "lower learning rate" in str(result)


@pytest.mark.parametrize("budget", [0, 150, 700])
def test_the_parameter_budget_is_hard(budget):
    runs = [grow(*mlp(), controller="random", param_budget=budget, steps=12, seed=n, compare=False) for n in range(3)]
    added = [row["added_params"] for result in runs for row in result.history]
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


def test_an_rnn_in_eval_mode_is_shown_to_cudnn_as_training_without_dropout():
    rnn, x, seen = nn.GRU(4, 8, 2, dropout=0.5).eval(), torch.randn(6, 3, 4), []
    expected = rnn(x)[0]
    rnn.register_forward_hook(lambda rnn, *_: seen.append(rnn.training))
    with patch.object(hosts, "device_of", lambda _: torch.device("cuda")):
        hosts.let_gradients_through_rnns(rnn), hosts.let_gradients_through_rnns(rnn)  # as two slots would
    assert_equal(rnn(x)[0], expected)
    with pytest.raises(RuntimeError):
        rnn(x[..., :2])
    assert seen == [True] and not rnn.training and rnn.dropout == 0.5
    assert not rnn.train()(x)[0].equal(expected)


class CausalConv(nn.Module):
    def __init__(self, padded):
        super().__init__()
        pad = lambda: nn.ConstantPad1d((2 * padded, 0), 0)
        self.body = nn.Sequential(pad(), nn.Conv1d(1, 8, 3), nn.ReLU(), pad(), nn.Conv1d(8, 8, 3), nn.ReLU())
        self.head = nn.Conv1d(8, 1, 1)

    def forward(self, signal):
        return self.head(self.body(signal))


def test_no_seed_lets_a_causal_host_see_the_future(results):
    tokens = counting()[:2]
    before, after = (results(gpt2)[1].model(t).logits for t in (tokens, tokens.index_fill(1, torch.tensor([8]), 5)))
    assert before[:, :8].equal(after[:, :8]) and not before[:, 8:].equal(after[:, 8:])

    result = grow(*encoder(causal=True), "self_attention", "self_attention")
    assert {site.mixing for site in result.sites} == {"causal"} and len(result.plan) == 2
    hidden = []
    result.model.encoder.register_forward_hook(lambda module, inputs, output: hidden.append(output))
    result.model(torch.cat([tokens[:1], tokens[:1].index_fill(1, torch.tensor([8]), 5)]))
    assert torch.allclose(*hidden[0][:, :8], atol=1e-6) and not torch.allclose(*hidden[0][:, 9:], atol=1e-3)

    signal = torch.randn(32, 1, 20)
    for padded in (True, False):
        data = (signal, signal[..., 0 if padded else 4 :])
        result = grow(CausalConv(padded), data, data, "conv_heavy", "conv_light", loss=F.mse_loss)
        assert len(result.plan) == 2
        assert not torch.autograd.functional.jacobian(lambda x: result.model(x)[0, 0, -2], signal[:1])[..., -1].any()


@pytest.mark.parametrize("pad", [0, 1, 31])
def test_no_seed_lets_padding_change_the_result(pad):
    model, train, val = encoder(pad=pad)  # nothing in these batches is padded
    with pytest.raises(esper.EsperError, match="plants self_attention"):
        grow(model, train, val, "self_attention")
    result = grow(model, train, val, "norm", "mlp")
    assert {site.mixing for site in result.sites} == {"none"} and len(result.plan) == 2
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


@pytest.mark.parametrize("controller", ["heuristic", "random"])
def test_a_registered_blueprint_is_planted_and_learns(controller):
    def mine(site):
        return nn.Sequential(nn.Tanh(), esper.zeroed(nn.Linear(site.width, site.width)))

    with patch.dict(BLUEPRINTS), keeping_every_seed():
        esper.register_blueprint("mine", fits=lambda site: site.kind == "vector")(mine)
        result = grow(*mlp(), controller=controller, blueprints="mine", steps=25, compare=False)
        assert {seed.blueprint for seed in result.plan} == {"mine"}
        assert all(graft.seed.body[1].weight.any() for graft in grafts_of(result.model).values())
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


def labels_seen(train, val, **options):
    """The batches of labels that were trained on, and those that each step was validated on."""
    seen = {True: [], False: []}

    class Spy(nn.Sequential):
        def forward(self, x):
            return super().forward(x), self.training

    def loss(output, labels):
        seen[output[1]].append(labels)
        return F.cross_entropy(output[0], labels)

    def on_step(row):
        if row["step"] == 1:
            seen[True].clear(), seen[False].clear()
        else:
            kept.extend([[*seen[True]], [*seen[False]]])

    kept = []
    grow(Spy(*mlp()[0]), train, val, steps=2, loss=loss, controller="none", on_step=on_step, **options)
    return kept


def test_loaders_sorted_by_class_are_sampled_fairly_with_their_settings_kept():
    x, y = blobs(3000)
    loader = DataLoader(TensorDataset(x[y.argsort()], y.sort().values), 64, drop_last=True)
    trained, validated = labels_seen(loader, loader)
    assert [(len(labels), len(labels.unique())) for labels in trained] == [(64, 3)] * 46
    monitored = torch.cat(validated)
    assert len(monitored) == 2048 and monitored.bincount().min() > 600


def test_imbalanced_rows_that_begin_with_one_class_keep_their_order():
    x, y = blobs(200)[0], (torch.arange(200) % 50 == 40).long()
    assert torch.cat(labels_seen(DataLoader(TensorDataset(x, y), 16), (x, y))[0]).equal(y)


def test_a_batch_size_above_the_number_of_rows_gives_one_batch_of_them_all():
    ((labels,), _) = labels_seen((X, Y), (X, Y), batch_size=1000)
    assert labels.sort().values.equal(Y.sort().values)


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
        ({"train": (X, np.array([*"abcd"] * 16)), "val": (X, np.array([*"abcd"] * 16))}, "labels include 3.*3 outputs"),
        ({"train": (X, np.array([None] * 64))}, "Encode them"),
        ({"model": torch.jit.script(mlp()[0])}, "TorchScript"),
        ({"model": mlp()[0].half()}, r"\.float\(\)"),
        ({"optimizer": torch.optim.LBFGS}, "LBFGS runs the model many times"),
        ({"device": "gpu"}, "device=gpu cannot be used"),
        ({"controller": SimpleNamespace(reset=id, act=lambda observation: "wait")}, r"shape \[1, 8\], not str"),
        ({"controller": 3}, "an object with `reset` and `act`"),
        ({"controller": "fixed", "blueprints": "lora"}, "conv_small or mlp_small at '4'.*are: lora"),
        ({"metric": F.l1_loss}, "direction"),
        ({"scheduler": lambda optimizer: None}, "total number of minibatches"),
        ({"freeze_host": True, "trainable": "heed"}, "no module or parameter named 'heed'"),
        ({"train": (X.index_fill(0, torch.tensor([63]), torch.nan), Y)}, "inputs contain NaN"),
        ({"train": (X, Y[:-1])}, r"different lengths: \[63, 64\]"),
        ({"val": (X[:0], Y[:0])}, "is empty"),
        ({"train": DataLoader([], 4)}, "is empty"),
        ({"train": iter([(X, Y)])}, "only once"),
        ({"train": (X, Y + 0.5)}, "Pass `loss`"),
        ({"train": X}, "no labels"),
        ({"train": list(DataLoader(TensorDataset(X, Y), 16))}, "could hold batches or examples"),
        ({"optimizer": lambda weights: torch.optim.SGD([*weights, X], 0.1)}, "not the model's"),
        ({"metric": (lambda output, y: {"a": 1}, "max")}, "one number"),
        ({"scheduler": torch.optim.lr_scheduler.OneCycleLR}, "total number of minibatches"),
        ({"train": (X[:, :5], Y)}, r"fails on a batch of torch.float32 \[16, 5\]"),
        ({"model": nn.Linear(12, 3)}, "no usable site"),
        (
            {"model": Encoder(), "train": encoder()[1], "val": encoder()[1], "slots": ["encoder.layer.1"]},
            "nearest are: encoder.layers.1",
        ),
        ({"loss": lambda output, y: F.cross_entropy(output, y, reduction="none")}, "scalar"),
        ({"optimizer": torch.optim.SGD([X], 0.1)}, "pass a function"),
        ({"controller": "heuristik"}, "heuristic"),
        ({"blueprints": ["conv_heavy"]}, "None of the blueprints"),
        ({"steps": 0}, "steps=0"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(esper.EsperError, match=message):
        grow(**{"model": mlp()[0], "train": (X, Y), "val": (X, Y)} | change)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_hosts_of_other_float_types_grow_and_rebuild(dtype, tmp_path):
    model, data = mlp()[0].to(dtype), (X.to(dtype), Y)
    result = grow(model, data, data, "mlp", "lora", freeze_host=True, seed_lr=0.02)
    result.save(tmp_path)
    assert result.loss < result.loss_before and esper.rebuild(model, tmp_path)(data[0]).equal(result.model(data[0]))


@pytest.mark.slow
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
    assert grow(*nonlinear(), steps=6, seed_lr=0.02, controller="heuristic").plan


def test_a_site_whose_output_the_loss_never_reads_is_not_offered():
    config = transformers.BertConfig(
        vocab_size=32, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16
    )
    model, data = transformers.BertForSequenceClassification(config), {"input_ids": counting(), "labels": Y[:48] % 2}
    assert "bert" not in [site.name for site in grow(model, data, data, steps=1, slots=8).sites]
    with pytest.raises(esper.EsperError, match="no effect on the loss"):
        grow(model, data, data, slots="bert")


def test_a_grown_language_model_generates_the_same_from_its_cache_and_with_left_padding(results):
    with pytest.raises(esper.EsperError, match="None of the blueprints"):
        grow(*gpt2(), blueprints="self_attention")
    model, tokens = results(gpt2)[1].model, counting()[:2, :6]
    options = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    whole = model.generate(tokens, use_cache=False, **options).logits
    padded = F.pad(tokens, (3, 0))
    cached = model.generate(padded, attention_mask=(padded > 0).long(), use_cache=True, **options).logits
    torch.testing.assert_close(cached, whole, atol=1e-4, rtol=0)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant, self.stem, self.head = reentrant, nn.LazyLinear(16), nn.Linear(16, 3)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(2))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = (
                block(x)
                if self.reentrant is None or not self.training
                else checkpoint(block, x, use_reentrant=self.reentrant)
            )
        return self.head(x)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_lazy_model_grows_the_same_with_gradient_checkpointing(reentrant):
    def losses(reentrant):
        torch.manual_seed(0)
        return [row["loss"] for row in grow(Checkpointed(reentrant), (X, Y), (X, Y), "mlp", "mlp", "mlp").history]

    assert losses(reentrant) == pytest.approx(losses(None), abs=1e-6)


@pytest.mark.slow
def test_exports_take_other_image_sizes_and_sequence_lengths(results, tmp_path):
    class Signal(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8)), nn.Linear(8, 3)

        def forward(self, series):
            return self.head(self.body(series).mean(1))

    data = blobs(32, (10, 4))
    signals = grow(Signal(), data, data, "self_attention")
    for result, inputs in ((results(resnet18)[1], torch.randn(3, 3, 96, 128)), (signals, torch.randn(3, 17, 4))):
        result.export(tmp_path / "grown.pt2")
        exported = torch.export.load(tmp_path / "grown.pt2").module()
        torch.testing.assert_close(exported(inputs), result.model(inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("collated", [True, False])
@pytest.mark.slow
def test_t5_grows_and_exports(collated, tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
    )
    tokens, labels = counting()[:8], counting()[:8, :5].clone()
    call = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    call["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels)
    batch = transformers.BatchEncoding({**dict(list(call.items())[: 2 + collated]), "labels": labels})
    loader = DataLoader([batch], batch_size=None, collate_fn=lambda batch: batch)
    result = grow(model, loader, loader, "mlp")
    assert result.loss == pytest.approx(result.model(**batch).loss.item(), abs=1e-5)
    result.export(tmp_path / "grown.pt2")
    shorter = {name: value[:3, :4] for name, value in call.items()}
    exported = torch.export.load(tmp_path / "grown.pt2").module()
    torch.testing.assert_close(exported(**shorter), result.model(**shorter).logits, atol=1e-4, rtol=0)


def test_growing_imports_no_hydra_gymnasium_or_lightning():
    script = """if True:
        import sys
        sys.modules.update(hydra=None, omegaconf=None, gymnasium=None, lightning=None)
        import esper, torch
        data = torch.randn(64, 4), torch.randint(2, (64,))
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
        print(esper.grow(model, data, data, steps=2), esper.grow(model, data, data, steps=2, controller="tamiyo"))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.count("Validation accuracy") == 2, done.stderr


class OwnAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Sequential(nn.Linear(4, 8), nn.ReLU()), nn.Linear(8, 3)

    def forward(self, x):
        heads = self.first(x).unflatten(2, (2, 4)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)
        return self.head(mixed.contiguous().view(x.shape[0], -1, 8).mean(1))


def test_an_export_runs_where_attention_lays_its_output_out_otherwise(tmp_path):
    data = blobs(96, (5, 4))
    result = grow(OwnAttention(), data, data, "mlp", slots=["first"], engine="loop")
    result.export(tmp_path / "grown.pt2")
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(torch.export.load(tmp_path / "grown.pt2").module()(data[0]), result.model(data[0]))


def test_a_frozen_rnn_keeps_its_own_weights_while_it_is_measured():
    rnn = nn.LSTM(2, 2).requires_grad_(False)
    with hosts.undisturbed(rnn):
        assert all(listed is own for listed, own in zip(rnn._flat_weights, rnn.parameters(), strict=True))
