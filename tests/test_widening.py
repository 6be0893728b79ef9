"""The width and the input as slots, and seeds that mix neighbouring tokens."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import accuracy, assert_equal, grow, keeping_every_seed, planting, small_env, synthetic
from models import bert, blobs, counting, encoder, gpt2, mlp, nonlinear, resnet18
from test_grower import Loop
from torch import nn
from torch.utils.checkpoint import checkpoint

import esper
from esper.controllers.schedule import FixedSchedules, Planting
from esper.env.episodes import play
from esper.growth.catalog import Catalog, count_parameters
from esper.growth.grafts import grafts_of
from esper.growth.pairs import LayerTrace
from esper.growth.sites import Role, features_of
from esper.growth.widening import NewUnits
from esper.tasks.hosts import pooled_cnn

X, Y = blobs(64)


class Between(nn.Module):
    def __init__(self, first, function, second):
        super().__init__()
        self.first, self.function, self.second = first, function, second

    def forward(self, x):
        return self.second(self.function(self.first(x)))


def width_of(model, inputs):
    return LayerTrace(model, lambda host: host(inputs).sum()).site(Role.WIDTH)


def dense(function):
    return Between(nn.Linear(12, 6), function, nn.Linear(6, 3)), X


def convolutional(function, second):
    return Between(nn.Conv2d(2, 6, 3, 2, 1), function, second), torch.randn(5, 2, 8, 8)


@pytest.mark.parametrize(
    "build",
    [
        lambda: dense(torch.relu_),
        lambda: dense(lambda h: h * torch.sigmoid(h)),
        lambda: dense(lambda h: F.leaky_relu(h, 0.3)),
        lambda: dense(transformers.activations.NewGELUActivation()),
        lambda: dense(nn.Sequential(nn.Tanh(), nn.LayerNorm(6), nn.Dropout(0.2), nn.ELU())),
        lambda: convolutional(lambda h: F.max_pool2d(h.relu(), 2).view(len(h), -1), nn.Linear(24, 3)),
        lambda: convolutional(lambda h: F.avg_pool2d(F.gelu(h), h.shape[2:]).flatten(1), nn.Linear(6, 3)),
        lambda: convolutional(lambda h: h.tanh().mean((2, 3)), nn.Linear(6, 3)),
        lambda: convolutional(lambda h: F.pad(h.relu(), (2, 0, 2, 0)), nn.Conv2d(6, 4, 3, dilation=2)),
        lambda: convolutional(
            nn.Sequential(nn.BatchNorm2d(6), nn.ReLU(), nn.Upsample(scale_factor=2)), nn.Conv2d(6, 4, 3, padding="same")
        ),
    ],
)
def test_a_branch_with_the_hosts_own_weights_computes_what_the_host_does(build):
    model, inputs = build()
    (pair,) = width_of(model, inputs).pairs
    branch = NewUnits(pair, units=6).eval()
    branch.first.load_state_dict(model.first.state_dict())
    branch.second.weight, model.second.bias = model.second.weight, None
    torch.testing.assert_close(branch(inputs), model.eval()(inputs))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda h: h.relu() + X[:, :6], "another tensor"),
        (lambda h: h.relu() * torch.ones(6), "such as a mask"),
        (lambda h: h.softmax(1), "no known activation"),
        (lambda h: h.view(-1, 2, 3).flip(1).flatten(1), "`view` lies between them"),
    ],
)
def test_a_pair_that_cannot_be_mirrored_is_left_out_with_the_reason(function, reason):
    assert reason in width_of(*dense(function))
    with pytest.raises(esper.EsperError, match=f"first → second: .*{reason}"):
        grow(dense(function)[0], (X, Y), (X, Y), slots="width", batch_size=64)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    data = {"input_ids": counting(), "labels": counting()}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)), data, data


@pytest.mark.parametrize(
    ("build", "count", "pair", "left_out"),
    [
        (mlp, 2, "0 → batch_norm → relu → 3", None),
        (resnet18, 9, "layer2.0.conv1 → batch_norm → relu → layer2.0.conv2", "another signal joins in"),
        (bert, 3, "bert.encoder.layer.1.intermediate.dense → gelu → bert.encoder.layer.1.output.dense", "value →"),
        (llama, 2, "model.layers.0.mlp.gate_proj → silu → gate → model.layers.0.mlp.down_proj", "o_proj"),
    ],
)
@pytest.mark.slow
def test_models_that_we_did_not_write_are_widened_saved_and_exported(build, count, pair, left_out, tmp_path):
    model, train, val = build()
    result = grow(model, train, val, "widen_small", slots="width", steps=3)
    (site,) = result.sites
    assert len(site.pairs) == count and pair in repr(site) and (left_out or "") in " ".join(site.left_out)
    assert result.added_params == pytest.approx(result.host_params / 2, rel=0.1)
    assert count_parameters(result.model) == result.host_params + result.added_params
    result.save(tmp_path), result.export(tmp_path / "grown.pt2")
    call = result.example.mapped(lambda tensor: tensor[:3])
    with torch.no_grad():
        expected, exported = features_of(call.on(result.model)), torch.export.load(tmp_path / "grown.pt2").module()
        torch.testing.assert_close(call.on(exported), expected, atol=1e-4, rtol=0)
        for twin in (esper.rebuild(model, tmp_path), copy.deepcopy(result.model)):
            assert_equal(features_of(call.on(twin)), expected)
        next(iter(grafts_of(result.model).values())).alpha = 0
        assert (features_of(call.on(result.model)) - expected).abs().max() > 2e-4


def test_the_default_slots_and_budget_leave_room_for_the_widest_seed():
    images = blobs(32, (1, 8, 8))
    model = pooled_cnn(1, 3, (16, 32, 64))
    result = grow(model, images, images, steps=2, controller="heuristic", blueprints=["widen_large", "curve"])
    assert [site.role for site in result.sites] == [*["features"] * 3, "input", "width"]
    assert [result.history[-1][f"blueprint/{name}"] for name in ("width", "input")] == ["widen_large", "curve"]
    catalog = Catalog(result.sites[-1:], ["widen_small", "widen", "widen_large"], 10**9)
    assert (catalog.parameters[0] / count_parameters(model)).tolist() == pytest.approx([0.5, 1, 2.5], rel=0.03)
    for options in ({"freeze_host": True}, {"blueprints": "mixer"}):
        assert len(grow(model, images, images, steps=1, **options).sites) == 3


@pytest.mark.parametrize(
    ("options", "offered"),
    [
        ({"controller": "heuristic"}, False),
        ({"controller": "heuristic", "slots": 2}, True),
        ({"freeze_host": True}, True),
        ({}, True),
    ],
)
def test_blueprints_that_won_nowhere_are_not_offered_to_the_heuristic_beside_a_width_slot(options, offered):
    model, _, val = mlp()
    model.requires_grad_(not options.pop("freeze_host", False))
    grower = esper.Grower(
        model, lambda host, batch: F.cross_entropy(host(batch[0]), batch[1]), [val], steps=3, **options
    )
    assert ("lora" in grower.course.catalog.names) == offered


def small_cnn():
    return pooled_cnn(1, 3, (4, 8, 8)), *[blobs(32, (1, 8, 8))] * 2


@pytest.mark.parametrize(
    ("build", "options", "is_policy"),
    [
        (mlp, {}, True),
        (mlp, {"freeze_host": True}, False),
        (small_cnn, {"slots": 3}, True),
        (encoder, {}, True),
    ],
)
def test_the_default_controller_is_the_policy_unless_the_host_is_frozen(build, options, is_policy):
    model, train, val = build()
    default, policy, heuristic = (
        grow(model, train, val, steps=4, compare=False, controller=name, **options).history
        for name in (None, "tamiyo", "heuristic")
    )
    assert (default == policy, default == heuristic) == (is_policy, not is_policy)


def test_seeds_that_meet_at_one_layer_are_delivered_as_they_were_validated(tmp_path):
    schedule = [Planting(step=0, slot=0, blueprint="mlp"), Planting(step=1, slot=2, blueprint="widen", blend="gate")]
    controller = FixedSchedules([[*schedule, Planting(step=4, slot=1, blueprint="curve", blend="gate")]])
    model, train, val = nonlinear(width=8)
    with keeping_every_seed():
        result = grow(model, train, val, steps=9, slots=["1", "input", "width"], controller=controller, seed_lr=0.02)
    assert [seed.blend for seed in result.plan] == ["add", "gate", "add"]
    assert result.loss == pytest.approx(result.rows[result.step]["loss"], abs=1e-6)
    twice = grow(result.model, train, val, "widen", slots="width")
    assert twice.sites[0].pairs == result.sites[2].pairs
    torch.save(nn.Sequential(twice.model).state_dict(), tmp_path / "state.pt")
    assert_equal(esper.rebuild(nn.Sequential(model), tmp_path / "state.pt")(val[0]), twice.model(val[0]))


def test_in_the_env_the_counterfactual_and_the_rent_are_those_of_the_delivered_model():
    env = small_env(*synthetic(), "slots.names=[input,width]", "env.batches_per_step=10", "task.seed_lr=0.02")
    plantings = [Planting(step=0, slot=slot, blueprint=name, hold=99) for slot, name in enumerate(("curve", "widen"))]
    episodes = play(env.start(env.instances("train", [0])), FixedSchedules([plantings]))
    model, data = episodes.deliver(0), env.setup.task.splits(None).validation
    whole = accuracy(model(data.inputs), data.targets)
    assert episodes.standing.quality.item() == pytest.approx(whole) and episodes.ledger.contribution.all()
    assert count_parameters(model) == episodes.facts.parameters + episodes.added_parameters
    assert episodes.seed_flops > episodes.host_flops / 2 and episodes.now.sensors[0, 1].any()
    for slot, graft in enumerate(grafts_of(model).values()):
        graft.alpha = 0
        without = accuracy(model(data.inputs), data.targets)
        assert episodes.ledger.contribution[0, slot].item() == pytest.approx(whole - without, abs=1e-4)
        graft.alpha = 1


def test_in_isolation_only_the_output_layers_of_a_widening_learn():
    loop, moved = Loop(controller=planting("widen"), slots="width"), []
    weights = lambda: loop.grower.state_dict()["core"]["seeds"][0]["weights"]
    for _ in range(3):
        before = weights()
        loop.epoch()
        moved.append(
            {
                name.split(".")[2]
                for name, value in weights().items()
                if "weight" in name and not value.equal(before[name])
            }
        )
    assert moved == [{"second"}, {"second"}, {"first", "between", "second"}]


def test_a_rollback_removes_a_widening():
    loop = Loop(controller=planting("widen"), slots="width")
    for _ in range(3):
        loop.epoch()
    before = copy.deepcopy(loop.model.state_dict())
    loop.model[0].weight.data.fill_(torch.nan)
    assert loop.epoch()["stage/width"] == "PRUNED" and not any(m._forward_hooks for m in loop.model.modules())
    assert_equal(loop.model.state_dict(), before)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_pair_may_span_two_gradient_checkpoints(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            for layer in self[1:]:
                x = checkpoint(layer, x, use_reentrant=reentrant) if self.training else layer(x)
            return x

    layers = [nn.Linear(12, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)]
    ours, plain = (
        grow(kind(*layers), (X, Y), (X, Y), "widen", slots="width") for kind in (Checkpointed, nn.Sequential)
    )
    assert ours.loss == pytest.approx(plain.loss, abs=0.02 if reentrant else 1e-6)


def test_threads_may_share_a_widened_model():
    model, both_inside, outputs = grow(*mlp(), "widen", slots="width").model, threading.Barrier(2), {}
    expected = {rows: model(X[rows : rows + 4]) for rows in (0, 4)}
    model[2].register_forward_hook(lambda module, inputs, output: (both_inside.wait(10), output)[1])
    threads = [threading.Thread(target=lambda n=n: outputs.update({n: model(X[n : n + 4])})) for n in expected]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert_equal(outputs, expected)


def test_a_compiled_model_is_widened():
    def losses(**options):
        return [
            row["loss"]
            for row in Loop(noisy=False, controller=planting("widen"), slots="width", steps=4, **options)
            .run()
            .grower.history
        ]

    assert losses(wrap=lambda model: torch.compile(model, backend="eager")) == pytest.approx(losses())


def test_a_convolution_is_offered_on_a_signal_and_not_on_a_table():
    signals = F.avg_pool1d(torch.randn(64, 1, 29), 6, 1)[:, 0]
    one_factor = torch.randn(64, 1) + 0.3 * torch.randn(64, 24)
    model = nn.Sequential(nn.Linear(24, 8), nn.ReLU(), nn.Linear(8, 3))
    for inputs, offered in ((signals, "input_conv"), (signals[:, torch.randperm(24)], "curve"), (one_factor, "curve")):
        result = grow(model, (inputs, Y), (inputs, Y), steps=2, controller="heuristic", batch_size=64)
        assert result.history[-1]["blueprint/input"] == offered


def test_short_conv_keeps_a_causal_host_causal_and_is_not_offered_with_a_cache_or_padding():
    result, hidden, tokens = grow(*encoder(causal=True), "short_conv", "short_conv"), [], counting()[:1]
    result.model.encoder.register_forward_hook(lambda module, inputs, output: hidden.append(output))
    result.model(torch.cat([tokens, tokens.index_fill(1, torch.tensor([8]), 5)]))
    assert len(result.plan) == 2 and torch.allclose(*hidden[0][:, :8], atol=1e-6)
    for case in (gpt2(), bert(), encoder(pad=0)):
        with pytest.raises(esper.EsperError, match="None of the blueprints"):
            grow(*case, blueprints="short_conv")


def test_a_widened_language_model_generates_the_same_from_its_cache():
    model, tokens = grow(*gpt2(), "widen", slots="width", steps=4).model, counting()[:2, :6]
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    cached, whole = (model.generate(tokens, use_cache=use, **options).logits for use in (True, False))
    torch.testing.assert_close(cached, whole, atol=1e-4, rtol=0)
