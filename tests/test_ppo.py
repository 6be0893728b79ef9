from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import read_metrics, small_env
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from test_run import run_here

from esper.callbacks.value_metrics import ValueDiagnostics
from esper.controllers.normalizer import RunningMoments
from esper.controllers.sampling import Decision, Logits, decide, replayed, sampled
from esper.controllers.tamiyo import PolicyController, PolicySpec, Tamiyo
from esper.env.episodes import Moment, play
from esper.env.rollout import collect
from esper.lifecycle.actions import HEADS, Op
from esper.lifecycle.state import Stage
from esper.training.ppo import Estimates, estimate_advantages, ppo_loss


def new_policy(env, blueprints=None):
    torch.manual_seed(0)
    spec = PolicySpec.of(env.config.policy, [env.setup.catalog])
    return Tamiyo(spec.model_copy(update={"blueprints": blueprints or spec.blueprints}))


@pytest.fixture(scope="module")
def collected():
    env = small_env("policy=all_heads")
    policy = new_policy(env)
    policy.learn_scales(collect(env, policy, env.instances("train", [0, 1])).features)
    return env, policy, collect(env, policy, env.instances("train", [2, 3]))


def test_gae_against_hand_worked_values():
    estimates = estimate_advantages(torch.tensor([[1.0, 0, 2]]), torch.tensor([[0.5, 1, 4]]), gamma=0.5, gae_lambda=0.5)
    # The last error is 2 - 4: nothing is bootstrapped past the horizon.
    assert estimates.td_error.tolist() == [[1, 1, -2]]
    assert estimates.advantage.tolist() == [[1.125, 0.5, -2]]
    assert estimates.target.tolist() == [[1.625, 1.5, 2]]


def test_replay_gives_a_ratio_of_one(collected):
    _, policy, rollout = collected
    decision, value, _ = policy(policy.read(rollout.features), replayed(rollout.decision.action))
    assert ((decision.log_prob - rollout.decision.log_prob).sum(-1).exp() - 1).abs().max() < 1e-5
    torch.testing.assert_close(value, rollout.value)


def test_nothing_leaks_from_one_episode_into_the_next(collected):
    env, policy, rollout = collected
    controller, values = PolicyController(policy), []
    for earlier in (5, 6):
        play(env.start(env.instances("train", [earlier])), controller)
        play(env.start(env.instances("train", [2])), controller)
        values.append((controller.value, controller.decision.log_prob))
    torch.testing.assert_close(*values, atol=0, rtol=0)

    inputs = policy.read(rollout.features)
    changed = replace(inputs, base=inputs.base + torch.tensor([1.0, 0, 0, 0])[:, None, None])
    before, after = (policy(each, replayed(rollout.decision.action))[0].log_prob for each in (inputs, changed))
    assert before[1:].equal(after[1:]) and not before[0].equal(after[0])


def test_only_heads_that_mattered_enter_the_ratio(collected):
    decision = collected[2].decision
    for op, heads in {Op.WAIT: {"op"}, Op.ADVANCE: {"op", "slot", "alpha_target", "tempo"}}.items():
        used = decision.log_prob[decision.action[..., 0] == op].any(0)
        assert {head for head, flag in zip(HEADS, used, strict=True) if flag} | {"slot"} == heads | {"slot"}


@given(st.integers(0, 10**6), st.sampled_from([1.0, 1e4, 1e30]))
def test_extreme_logits_stay_finite_and_never_pick_an_illegal_action(collected, seed, scale):
    masks, draw = collected[2].features.masks, torch.Generator().manual_seed(seed)
    logits = Logits(*((scale * torch.randn(m.shape, generator=draw)).requires_grad_() for m in vars(masks).values()))
    noise = torch.randint(3, (*masks.op.shape[:2], len(HEADS)), generator=draw) / 2  # 0 and 1 are the edge cases
    decision = decide(logits, masks, sampled(noise))
    assert masks.combine(lambda mask: mask.flatten(0, 1), masks).allows(decision.action.flatten(0, 1)).all()
    (decision.log_prob.sum() + decision.entropy.sum()).backward()
    for name, mask in vars(masks).items():
        assert getattr(logits, name).grad.isfinite().all() and not getattr(logits, name).grad[~mask].any()


def test_an_illegal_op_has_probability_zero_and_a_uniform_head_has_entropy_one(collected):
    masks = collected[2].features.masks[:1, 0]
    flat = Logits(*(torch.zeros(mask.shape) for mask in vars(masks).values()))
    seen = []
    decision = decide(flat, masks, lambda log_probs, heads: seen.append(log_probs.exp()) or log_probs.argmax(-1))
    assert seen[0].flatten().tolist() == [0.5, 0.5, 0, 0, 0, 0]
    assert decision.entropy[0, 0].item() == pytest.approx(1)


def test_steps_with_one_legal_action_carry_no_policy_loss(collected):
    env, _, rollout = collected
    forced = replace(rollout.decision, free=torch.zeros_like(rollout.decision.free))
    estimates = estimate_advantages(rollout.reward, rollout.value, 0.99, 0.95)
    loss, row = ppo_loss(
        replace(forced, log_prob=forced.log_prob + 1), forced, rollout.value, estimates, env.config.ppo
    )
    assert row["policy_loss"] == 0 and loss.isfinite()


@pytest.mark.parametrize("slots", ["one", "five"])
def test_one_policy_serves_any_slot_count_and_picks_only_blueprints_it_knows(slots):
    env = small_env(f"slots={slots}")
    policy = new_policy(env, ["mixer", "not_on_offer", "norm"])
    episodes = play(env.start(env.instances("train", [0] * 12)), PolicyController(policy))
    chosen = Moment.stack(episodes.history, 1).state.blueprint.unique().tolist()
    assert {env.setup.catalog.names[index] for index in chosen if index >= 0} == {"mixer", "norm"}


@given(st.lists(st.integers(0, 30), min_size=1, max_size=5))
def test_running_moments_equal_those_of_the_pooled_data(sizes):
    torch.manual_seed(0)
    batches, moments = [100 + torch.randn(size, 3) * (1 + size) for size in [*sizes, 2]], RunningMoments(3)
    for batch in batches:
        moments.update(batch)
    torch.testing.assert_close(
        (moments.variance, moments.mean), torch.var_mean(torch.cat(batches).double(), 0, correction=0)
    )


def value_metrics(*batches):
    metric = ValueDiagnostics()
    for batch in batches:
        metric.update(*batch)
    return {name: value.item() for name, value in metric.compute().items()}


def test_value_metrics_against_numpy_and_scipy():
    torch.manual_seed(0)
    data = torch.randn(3, 8, 25).exp()
    data[1] += data[0]
    value, target, td = data.flatten(1).double().numpy()
    assert value_metrics(data[:, :3], data[:, 3:]) == pytest.approx(
        {
            "v_return_correlation": stats.pearsonr(value, target).statistic,
            "td_error_mean": td.mean(),
            "td_error_std": td.std(),
            "bellman_error": np.mean(td**2),
            **{f"return_p{q}": np.percentile(target, q) for q in (10, 50, 90)},
            "return_variance": target.var(),
            "return_skewness": stats.skew(target),
        }
    )


@pytest.mark.filterwarnings("ignore:The ``compute``")
def test_value_metrics_of_empty_and_constant_input():
    assert set(value_metrics().values()) == set(value_metrics(torch.zeros(3, 0)).values()) == {0}
    constant = value_metrics(torch.full((3, 7), 0.1))
    assert constant["v_return_correlation"] == constant["return_skewness"] == 0


def test_the_clipped_loss_against_hand_worked_values():
    def decision(log_prob):
        log_prob = torch.tensor(log_prob)[None, :, None]
        return Decision(log_prob.long(), torch.ones_like(log_prob).bool(), log_prob, torch.full_like(log_prob, 0.5))

    # The advantages standardize to +1, +1, -1, -1; each sign meets a ratio above and one below the clip of 0.2.
    advantage, ratios = torch.tensor([[5.0, 5, 1, 1]]), np.array([1.5, 0.5, 1.4, 0.7])
    estimates = Estimates(advantage, advantage, advantage, target=torch.tensor([[1.0, 1, 1, 3]]))
    config = small_env().config.ppo.model_copy(update={"clip": 0.2, "value_coef": 0.5, "entropy_coef": 0.1})
    loss, row = ppo_loss(decision(np.log(ratios)), decision([0.0] * 4), torch.zeros(1, 4), estimates, config)
    policy, value = -(1.2 + 0.5 - 1.4 - 0.8) / 4, (1 + 1 + 1 + 9) / 4 / 2
    kl = np.mean(ratios - 1 - np.log(ratios))
    assert {name: each.item() for name, each in row.items()} == pytest.approx(
        {"policy_loss": policy, "value_loss": value, "kl": kl, "clip_fraction": 1}
    )
    assert loss.item() == pytest.approx(0.125 + 0.5 * 1.5 - 0.1 * 0.5)


def only_the_last_slot(step, config):
    """A toy problem: a seed in the last slot earns a point a step, and one anywhere else costs as much."""
    active = (step.after.stage >= Stage.GERMINATED) & (step.after.stage <= Stage.FOSSILIZED)
    return active.float() @ torch.tensor([-1.0, -1, 1]), torch.zeros_like(step.after.contribution)


def test_ppo_learns_a_toy_problem(tmp_path):
    sizes = (
        "env.num_envs=16",
        "env.group_size=8",
        "env.episode_length=3",
        "env.batches_per_step=1",
        "env.batch_size=8",
    )
    run_here(tmp_path, "reward.function=test_ppo.only_the_last_slot", "trainer.max_epochs=25", "ppo.lr=1e-3", *sizes)
    returns = [row["episode/return"] for row in read_metrics(tmp_path)]
    assert returns[0] < 0 and np.mean(returns[-3:]) > 2.7  # of at most 3


def test_a_head_that_is_switched_off_takes_its_value_or_else_the_next_legal_one():
    heads = "policy.heads={blend:gate,dwell:1,seed_lr:2,alpha_target:0.7,tempo:3}"
    env = small_env(heads, "actions.seed_lr=0.5", "env.episode_length=25", "env.lifecycle.unstable_fit=0")
    policy = Tamiyo(PolicySpec.of(env.config.policy, [env.setup.catalog]))
    rollout = collect(env, policy, env.instances("train", range(4)))
    state = rollout.history.state
    assert not rollout.decision.free[..., 3:].any() and rollout.decision.free[..., :3].any((0, 1)).all()
    assert set(state.blend[state.active].tolist()) == {2} and set(state.seed_lr[state.active].tolist()) == {0.5}
    rising = state.blended & ~state.fading
    assert state.alpha_target[rising].unique().tolist() == pytest.approx([0.7])
    assert state.tempo[rising].equal(torch.where(state.unstable[rising], 5.0, 3.0)) and state.unstable[rising].any()
