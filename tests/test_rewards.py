import pytest
import torch
from helpers import action, scripted, small_env
from hypothesis import given, settings
from hypothesis import strategies as st
from models import FUSED_LAYERS

from esper.controllers.simple import Random
from esper.env.episodes import Moment
from esper.env.rewards import Reward
from esper.env.rollout import subtract_group_baseline
from esper.growth.flops import count_flops
from esper.lifecycle.actions import Op
from esper.lifecycle.state import Stage
from esper.tasks.base import Instance

LONG = ("env.episode_length=20", "env.batches_per_step=2")
PLANT = {"blueprint": "conv_light"}
BLEND_IN = {0: (Op.GERMINATE, 1, PLANT), 2: (Op.ADVANCE, 1, {})}
EXPLOITS = {
    "wait in HOLDING": BLEND_IN,
    "churn": {t: (op, 0, PLANT) for start in (0, 7, 14) for t, op in ((start, Op.GERMINATE), (start + 2, Op.PRUNE))},
    "retarget": BLEND_IN
    | {t: (Op.SET_ALPHA_TARGET, 1, {"alpha_target": (0.5, 1)[t % 2 == 0]}) for t in (5, 8, 11, 14)},
    "fossilize a useless seed": {
        0: (Op.GERMINATE, 0, {"blueprint": "norm"}),
        2: (Op.ADVANCE, 0, {"tempo": 5}),
        7: (Op.FOSSILIZE, 0, {}),
    },
}


def check_return(episodes, rewards, name):
    """The discounted return must be what the first and last standings alone imply."""
    reward, gamma, steps = Reward.stack(rewards, 1), episodes.settings.gamma, episodes.length
    discount = gamma ** torch.arange(steps)
    first, last = episodes.history[0].standing, episodes.standing
    expected = {
        "contribution": gamma**steps * last.score - first.score,
        "loss": gamma**steps * (last.loss_fall - last.rent),
        "sparse": gamma ** (steps - 1) * last.score,
    }[name]
    torch.testing.assert_close((reward.total - reward.penalty) @ discount, expected, atol=1e-3, rtol=0)
    return reward


@settings(max_examples=6)
@given(st.integers(0, 10**6))
@pytest.mark.parametrize("name", ["contribution", "loss", "sparse"])
def test_shaping_telescopes_for_any_legal_sequence(name, seed):
    env = small_env(*LONG, f"reward={name}")
    episodes = env.start(
        [Instance(seed, **{k: v for k, v in vars(env.instances("train", [0])[0]).items() if k != "seed"})] * 6
    )
    controller, rewards = Random(), []
    controller.reset(episodes.observe())
    while not episodes.done:
        rewards.append(episodes.step(controller.act(episodes.observe())))
        assert episodes.last_success.all()
    assert check_return(episodes, rewards, name).shaping.any() == (name == "contribution")


@pytest.mark.parametrize("name", ["contribution", "loss", "sparse"])
@pytest.mark.parametrize("exploit", EXPLOITS)
def test_an_exploiter_gets_only_what_its_final_score_earns(exploit, name):
    env = small_env(*LONG, f"reward={name}")
    episodes = env.start(env.instances("train", [0, 1]))
    check_return(episodes, scripted(episodes, EXPLOITS[exploit]), name)
    assert (episodes.standing.rent > 0).all()


def test_each_op_is_credited_with_its_own_slots_contribution():
    env = small_env("env.episode_length=16", "env.batches_per_step=12")
    episodes = env.start(env.setup.task.architectures()[-1:])  # with two kernels cut, a late convolution is worth a lot
    step, early, late = episodes.engine.step, 0, 2

    def with_the_early_seed_stalled(seeds, *arguments):
        seeds.lr_scale = seeds.lr_scale * torch.tensor([0.0, 1, 1])
        return step(seeds, *arguments)

    script = {
        0: (Op.GERMINATE, late, {"blueprint": "conv_heavy"}),
        1: (Op.GERMINATE, early, PLANT),
        2: (Op.ADVANCE, late, {}),
    }
    script |= {3: (Op.ADVANCE, early, {}), 12: (Op.FOSSILIZE, early, {}), 13: (Op.FOSSILIZE, late, {})}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(episodes.engine, "step", with_the_early_seed_stalled)
        shaping = Reward.stack(scripted(episodes, script), 1).shaping[0]
    contribution = Moment.stack(episodes.history, 1).standing.contribution[0]
    assert contribution[13, late] > 5
    assert not contribution[:, early].any() and not shaping[:, early].any()
    assert shaping[13, late].item() == pytest.approx(
        0.1 * (episodes.settings.gamma - 0.75) * contribution[13, late].item(), rel=1e-4
    )


def test_rent_is_paid_on_blended_seeds_and_refunded_on_pruning():
    env = small_env("reward.flops_rent=0")
    episodes = env.start(env.setup.task.architectures()[:1])
    scripted(episodes, BLEND_IN | {5: (Op.PRUNE, 1, {})})
    rent = Moment.stack(episodes.history, 1).standing.rent[0]
    assert rent.tolist() == pytest.approx([0, 0, 0, *[1.5 * 272 / 538] * 5, 0, 0, 0])


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize(("make", "products"), FUSED_LAYERS)
def test_fused_layers_count_their_products(make, products, with_gradients):
    layer = make().eval()
    with torch.set_grad_enabled(with_gradients):
        assert count_flops(lambda: layer(torch.randn(3, 10, 8))) == 2 * 3 * 10 * products
    assert torch.backends.mha.get_fastpath_enabled()


def test_flops_rent_counts_training_and_probes_and_fossilizing_saves_some():
    env = small_env("reward.rent=0")
    episodes = env.start(env.setup.task.architectures()[:1] * 2)
    for op in (Op.GERMINATE, Op.WAIT):
        episodes.step(action(episodes, op, 1, **PLANT))
    host = 2 * (20 * 8 * 5 + 10 * 8 * 24 + 5 * 8 * 24 + 80)
    seed = 2 * 10 * (8 * 24 + 8 * 8) + 2 * 80
    expected = 0.1 * (2 * 3 * 192 * seed) / (10 * (3 * 192 + 256) * host)
    assert episodes.standing.rent.tolist() == pytest.approx([expected] * 2)
    for op in (Op.ADVANCE, Op.WAIT, Op.WAIT):
        episodes.step(action(episodes, op, 1))
    episodes.step(action(episodes, Op.FOSSILIZE, 1) * torch.tensor([[1], [0]]))
    assert episodes.state.stage[:, 1].tolist() == [Stage.FOSSILIZED, Stage.HOLDING]
    assert episodes.seed_flops.diff().item() == 256 * (host + seed)


def test_the_baseline_is_the_mean_of_the_other_envs_in_the_group():
    reward = torch.tensor([[1.0], [2], [6], [10], [10], [10]])
    assert subtract_group_baseline(reward, 3).flatten().tolist() == [-3, -1.5, 4.5, 0, 0, 0]
    assert subtract_group_baseline(reward, 1).equal(reward)
