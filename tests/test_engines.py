import gc
import logging
import re
from functools import cache

import pytest
import torch
from helpers import action, mixed_schedules, scripted, small_config, small_env, synthetic
from torch import nn

from esper.common.errors import EsperError
from esper.controllers.simple import NoGrowth
from esper.env.episodes import Moment, play
from esper.env.vector import GrowthEnv
from esper.growth.blueprints import BLUEPRINTS, Blueprint
from esper.growth.grafts import grafts_of
from esper.growth.layers import zeroed
from esper.growth.sensors import Tap
from esper.lifecycle.actions import Op
from esper.lifecycle.state import Stage

FAST = ["compiled", "fused"]
ENGINES = [*FAST, "loop"]
IN_TORCH = ["fused", "loop"]
# Adam turns rounding noise in a near-zero gradient into a full-sized step, so the comparisons use a gentle rate.
GENTLE = ("task.optimizer.lr=0.002", "task.seed_lr=0.002")
HOSTS = {
    "mnist1d": (),
    "five slots, leaky isolation": (
        "slots=five",
        "env.isolation=partial",
        "env.host_grad_clip=0.1",
        "env.seed_grad_clip=0.1",
    ),
    "warm-up and cosine decay": ("task.schedule=cosine", "task.warmup=0.2"),
    "BatchNorm images": synthetic(),
    "BatchNorm signals": synthetic("SyntheticSignals"),
    "frozen host": (*synthetic(), "env.freeze_host=true"),
}


def grown(*overrides, indices=(0, 0, 1, 2), schedules=None):
    env = small_env(*GENTLE, *overrides)
    episodes = play(env.start(env.instances("train", indices)), schedules or mixed_schedules())
    return episodes, [episodes.deliver(index).state_dict() for index in range(len(indices))]


def assert_same_losses(fast, loop):
    # Rounding now and then flips a ReLU or a maximum, after which that env drifts a little.
    gaps = (fast.losses - loop.losses).abs()
    assert gaps.median() < 1e-6 and gaps.max() < 1e-3


def weights(state):
    return {name: value.cpu() for name, value in state.items() if value.is_floating_point()}


@cache
def in_the_loop(host):
    return grown(*HOSTS[host], "env.engine=loop")


@pytest.mark.parametrize("engine", FAST)
@pytest.mark.parametrize("host", HOSTS)
def test_whole_episodes_equal_the_loop(host, engine):
    (fast, fast_models), (loop, loop_models) = grown(*HOSTS[host], f"env.engine={engine}"), in_the_loop(host)
    stages = Moment.stack(fast.history, 1).state.stage
    assert max(len(stages[:, step].unique()) for step in range(11)) >= 4
    assert stages.equal(Moment.stack(loop.history, 1).state.stage)
    assert_same_losses(fast, loop)
    for name in ("train_loss", "gradient_norm", "movement", "sensors"):
        torch.testing.assert_close(getattr(fast.now, name), getattr(loop.now, name), atol=5e-3, rtol=5e-3)
    torch.testing.assert_close(fast.train_quality, loop.train_quality, atol=2.1, rtol=0)  # one example in 48
    # In an env that has drifted, one of the 256 validation examples may change sides.
    apart = (fast.ledger.contribution - loop.ledger.contribution).abs().amax(1).sort().values
    assert apart[-2] < 0.11 and apart[-1] < 0.4
    pairs = zip(fast_models, loop_models, strict=True)
    gaps = [max((ours[name] - value).abs().max() for name, value in weights(theirs).items()) for ours, theirs in pairs]
    assert sorted(gaps)[-2] < 1e-3 and max(gaps) < 0.05  # every weight, but for one env that may have drifted


@pytest.mark.parametrize("host", ["mnist1d", "BatchNorm images"])
def test_envs_that_share_their_inputs_equal_the_loop(host):
    fast, loop = (grown(*HOSTS[host], f"env.engine={engine}", indices=(0, 0, 1, 1))[0] for engine in IN_TORCH)
    assert_same_losses(fast, loop)


@pytest.mark.parametrize("engine", IN_TORCH)
def test_bfloat16_stays_close_to_float32(engine):
    half, full = (grown(*synthetic(), f"env.engine={engine}", f"env.precision={p}")[0] for p in ("bfloat16", "float32"))
    assert 0 < (half.losses - full.losses).abs().max() < 0.05


@pytest.mark.parametrize(("engine", "rounding"), [("compiled", 0), ("fused", 1e-5)])
def test_results_do_not_depend_on_the_number_of_workers(engine, rounding):
    alone, models = grown(f"env.engine={engine}")
    with GrowthEnv(small_config(*GENTLE, f"env.engine={engine}", "env.workers=2")) as env:
        shared = play(env.start(env.instances("train", (0, 0, 1, 2))), mixed_schedules())
        torch.testing.assert_close(shared.losses, alone.losses, atol=rounding, rtol=0)
        torch.testing.assert_close(shared.deliver(3).state_dict(), models[3], atol=10 * rounding, rtol=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_hosts_and_seeds_follow_the_schedule(engine, monkeypatch):
    env = small_env(f"env.engine={engine}", "task.schedule=cosine", "task.warmup=0.2")
    factors = [factor for step in range(10) for factor in env.setup.task.lr_factors(step)]
    assert [factors[n] for n in (0, 5, 6, 14, 18)] == pytest.approx([1 / 6, 1, 1, 0.75, 0.5]) and factors[-1] < 0.01
    monkeypatch.setattr(env.setup.task, "lr_factors", lambda step: [float(step < 7)] * 3)
    episodes = play(env.start(env.instances("train", [0])), mixed_schedules())
    assert episodes.state.active.all() and not episodes.now.movement.any()
    still = play(env.start(env.instances("train", [0])), NoGrowth()).losses[0]
    assert still[6] != still[7] == still[9]


def register(monkeypatch, name, build):
    monkeypatch.setitem(BLUEPRINTS, name, Blueprint(name, build, lambda site: True))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("host", ["mnist1d", "BatchNorm images"])
@pytest.mark.parametrize("seed_lr", [0.01, 1e30])
def test_a_training_seed_leaves_the_host_untouched_even_if_it_explodes(engine, host, seed_lr):
    env = small_env(*HOSTS[host], f"env.engine={engine}", f"task.seed_lr={seed_lr}", "env.host_grad_clip=0.05")
    episodes = env.start(env.instances("train", [0, 0]))
    for slot in range(3):
        chosen = action(episodes, Op.GERMINATE, slot, blueprint="conv_light", blend=("add", "multiply", "gate")[slot])
        chosen[1] = 0
        episodes.step(chosen)
    play(episodes, NoGrowth())
    assert (episodes.state.stage[0] == Stage.TRAINING).all()
    assert episodes.state.healthy[0].tolist() == [seed_lr < 1] * 3
    torch.testing.assert_close(episodes.deliver(0).state_dict(), episodes.deliver(1).state_dict(), atol=1e-6, rtol=0)


def test_a_training_seed_draws_on_its_own_random_stream(monkeypatch):
    register(
        monkeypatch, "noisy", lambda site: nn.Sequential(nn.Dropout(0.5), zeroed(nn.Conv2d(site.width, site.width, 1)))
    )
    env = GrowthEnv(small_config(*synthetic("SyntheticDropout")))
    episodes = env.start(env.instances("train", [0, 0]))
    episodes.step(action(episodes, Op.GERMINATE, blueprint="noisy") * torch.tensor([[1], [0]]))
    play(episodes, NoGrowth())
    assert episodes.ledger.movement[0, 0] > 0
    torch.testing.assert_close(episodes.deliver(0).state_dict(), episodes.deliver(1).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_weaker_isolation_lets_the_seed_move_the_host(engine):
    env = small_env(f"env.engine={engine}", "env.isolation=none")
    episodes = env.start(env.instances("train", [0, 0]))
    episodes.step(action(episodes, Op.GERMINATE, 2, blueprint="conv_light") * torch.tensor([[1], [0]]))
    play(episodes, NoGrowth())
    assert (episodes.deliver(0).block1.conv.weight - episodes.deliver(1).block1.conv.weight).abs().max() > 1e-3


@pytest.mark.parametrize("engine", ENGINES)
def test_layers_before_a_slot_still_learn_at_alpha_one(engine):
    env = small_env(f"env.engine={engine}")
    episodes = env.start(env.instances("train", [0]))
    for op in (Op.GERMINATE, Op.WAIT, Op.ADVANCE, Op.WAIT, Op.WAIT):
        episodes.step(action(episodes, op, 2, blueprint="conv_light"))
    assert episodes.state.alpha[0, 2] == 1
    before = episodes.deliver(0).block1.conv.weight
    episodes.step(action(episodes, Op.WAIT))
    assert (episodes.deliver(0).block1.conv.weight - before).abs().max() > 1e-3


@pytest.mark.parametrize("engine", ENGINES)
def test_the_counterfactual_is_that_of_the_delivered_model_and_changes_nothing(engine):
    env = small_env(*synthetic(), f"env.engine={engine}", "env.batches_per_step=10", "task.seed_lr=0.03")
    episodes = env.start(env.instances("train", [0]))
    plant = {"blueprint": "mixer"}
    scripted(
        episodes,
        {0: (Op.GERMINATE, 0, plant), 1: (Op.GERMINATE, 1, plant), 2: (Op.ADVANCE, 0, {}), 3: (Op.ADVANCE, 1, {})},
    )
    model, data = episodes.deliver(0), env.setup.task.splits(None).validation

    def accuracy():
        return 100 * (model(data.inputs).argmax(1) == data.targets).float().mean().item()

    whole = accuracy()
    assert episodes.standing.quality.item() == pytest.approx(whole)
    assert episodes.ledger.contribution[0, 0] != episodes.ledger.contribution[0, 1]
    for slot in (0, 1):
        graft = [*grafts_of(model).values()][slot]
        graft.alpha = 0
        assert episodes.ledger.contribution[0, slot].item() == pytest.approx(whole - accuracy(), abs=1e-4)
        graft.alpha = 1
    rng = torch.get_rng_state()
    episodes.engine.evaluate(episodes.seeds, "validation")
    assert torch.get_rng_state().equal(rng)
    torch.testing.assert_close(episodes.deliver(0).state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("engine", FAST)
def test_a_host_that_suits_no_fast_engine_falls_to_the_loop_and_says_why(engine, caplog):
    with caplog.at_level(logging.INFO):
        assert GrowthEnv(small_config(*synthetic("SyntheticDropout"))).setup.choice.name == "loop"
    assert re.search(f"Not {engine}: [^.]*dropout", caplog.text)
    with pytest.raises(EsperError, match="dropout"):
        GrowthEnv(small_config(*synthetic("SyntheticDropout"), f"env.engine={engine}"))


def test_a_blueprint_that_looks_across_channels_is_not_fused(monkeypatch):
    register(
        monkeypatch, "soft", lambda site: nn.Sequential(nn.Softmax(1), zeroed(nn.Conv1d(site.width, site.width, 1)))
    )
    with pytest.raises(EsperError, match="blueprint soft cannot be fused"):
        GrowthEnv(small_config("env.engine=fused"))


@pytest.mark.parametrize("engine", IN_TORCH)
def test_no_activation_outlives_its_step(engine):
    grown(f"env.engine={engine}")
    gc.collect()
    assert sum(type(thing) is Tap for thing in gc.get_objects()) <= 3  # the last step's, one for each slot
