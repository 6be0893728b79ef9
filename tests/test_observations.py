from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.vector import VectorEnv
from helpers import accuracy, action, small_env, synthetic

from esper.common.errors import EsperError
from esper.controllers.normalizer import Normalizer
from esper.controllers.sampling import replayed
from esper.controllers.tamiyo import FEATURES, PolicySpec, Tamiyo
from esper.env.rollout import collect
from esper.growth.features import BASE_FEATURES, SLOT_FEATURES, TASK_FEATURES, Features
from esper.growth.plan import PlannedSeed
from esper.growth.sensors import SENSORS, Moments, sensors_of
from esper.lifecycle.actions import Op
from esper.lifecycle.state import Stage

CONSTANT = {
    *("last_action_success", "has_classes", "log_steps"),
    *(f"stage_{name}" for name in ("unknown", "dormant", "pruned", "embargoed", "resetting")),
}
PROVOKED = (
    "policy=all_heads",
    "env.episode_length=25",
    "env.group_size=4",
    "env.lifecycle.vanishing_norm=0.02",
    "env.lifecycle.exploding_norm=2",
)


@pytest.fixture(scope="module")
def policy_and_rollout():
    torch.manual_seed(0)
    rollouts = []
    for env in (small_env(*PROVOKED), small_env(*synthetic(), *PROVOKED)):
        policy = Tamiyo(PolicySpec.of(env.config.policy, [env.setup.catalog]))
        rollouts.append(collect(env, policy, env.instances("train", range(3))))
    return policy, type(rollouts[0]).cat(rollouts)


def test_the_observation_has_121_features_for_three_slots(policy_and_rollout):
    assert (len(BASE_FEATURES), len(SLOT_FEATURES)) == (24 + 7, 30)
    assert policy_and_rollout[1].features.flat.shape[-1] == 121


def test_every_feature_varies_and_receives_gradient(policy_and_rollout):
    policy, rollout = policy_and_rollout
    policy.learn_scales(rollout.features)
    policy.trunk[0].reset_parameters()  # the task features' weights start at zero
    seen = Features(**vars(rollout.features))
    for group in (*FEATURES, "costs"):
        setattr(seen, group, getattr(seen, group).clone().requires_grad_())
    decision, value, _ = policy(policy.read(seen), replayed(rollout.decision.action))
    (decision.log_prob.sum() + value.sum()).backward()
    assert seen.costs.grad[seen.costs > 0].any()
    for group, names in FEATURES.items():
        values = getattr(seen, group)
        for name, column, gradient in zip(names, values.flatten(0, -2).T, values.grad.flatten(0, -2).T, strict=True):
            if not name.startswith("kind_"):
                assert (column.min() == column.max()) == (name in CONSTANT), name
            assert gradient.abs().sum() > 0, name


def test_inactive_slots_are_zero_before_and_after_normalizing(policy_and_rollout):
    policy, rollout = policy_and_rollout
    policy.learn_scales(rollout.features)
    inactive = ~rollout.history.state.active[:, :-1]
    assert inactive.equal(rollout.features.blueprint == -1) and inactive.any()
    assert not rollout.features.slots[inactive].any() and not policy.read(rollout.features).slots[inactive].any()
    assert rollout.features.sites[inactive].any(-1).all()


def test_feedback_describes_the_previous_action(policy_and_rollout):
    rollout = policy_and_rollout[1]
    last_op = rollout.features.base[..., BASE_FEATURES.index("last_op_wait") :].argmax(-1)
    assert (last_op[:, 0] == Op.WAIT).all()
    assert last_op[:, 1:].equal(rollout.decision.action[:, :-1, 0] * ~rollout.history.rolled_back[:, 1:-1])


def test_features_follow_their_formulas():
    env = small_env()
    episodes = env.start(env.setup.task.architectures()[:1])
    contributions = []
    for op in (Op.GERMINATE, Op.WAIT, Op.ADVANCE, Op.WAIT, Op.WAIT, Op.FOSSILIZE, Op.WAIT):
        episodes.step(action(episodes, op, 1, blueprint="conv_light"))
        contributions.append(episodes.ledger.contribution[0, 1].item())
        if episodes.steps == 1:
            first = dict(zip(BASE_FEATURES, episodes.observe().features.base[0].tolist(), strict=True))
            assert [first[f"loss_lag_{lag}"] for lag in (4, 3, 2)] == [0, 0, 0]
            assert first["loss_lag_1"] == pytest.approx(np.log1p(episodes.losses[0, 0].item()) / np.log(11))
            assert episodes.observe().features.slots[0, 1, SLOT_FEATURES.index("gradient_health_prev")] == 1
    slot = dict(zip(SLOT_FEATURES, episodes.observe().features.slots[0, 1].tolist(), strict=True))
    assert slot["counterfactual_fresh"] == pytest.approx(0.995**2)
    assert slot["seed_params"] == pytest.approx(272 / 538)
    assert (slot["blend_duration"], slot["epochs_in_stage_norm"]) == pytest.approx((0.5, 0.2))
    assert slot["alpha_contribution_corr"] == pytest.approx(np.corrcoef([1, 2, 3], contributions[2:5])[0, 1], abs=1e-4)


@pytest.mark.parametrize("engine", ["compiled", "fused", "loop"])
def test_task_features_follow_their_formulas(engine):
    env = small_env(f"env.engine={engine}", "task.optimizer.lr=1e-12")
    task, instance = env.setup.task, env.setup.task.architectures()[0]
    episodes, host = env.start([instance]), task.build_host(instance)
    episodes.step(action(episodes, Op.WAIT))
    seen = episodes.observe().features
    read = dict(zip(TASK_FEATURES, seen.task[0].tolist(), strict=True))
    trained = np.mean([accuracy(host(inputs), labels) for inputs, labels in task.train_batches(instance, 0)])
    rows, quality, (entry, loss) = len(task.splits(instance).train), episodes.now.quality.item(), episodes.losses[0]
    expected = {
        "log_host_parameters": np.log10(538),
        "log_examples_per_parameter": np.log10(rows / 538),
        "log_classes": 1,
        "log_steps": 1,
        "train_accuracy": trained / 100,
        "quality_above_chance": (quality - 10) / 90,
        "log_error": np.log10(100 - quality),
        "loss_fall_rate": (entry / loss).log10().item(),
    }
    assert trained != quality and {name: read[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    costs = dict(zip(episodes.catalog.names, seen.costs[0, 1].tolist(), strict=True))
    assert (costs["conv_light"], costs["lora"]) == pytest.approx((272 / 538, 0))


def test_a_classifier_can_be_judged_by_its_loss():
    env = small_env("task.judged_by=loss")
    episodes = env.start(env.instances("train", [0]))
    assert [episodes.measure_whole(split)[1][0, 0] for split in ("validation", "test")] == pytest.approx(
        [0, 0], abs=1e-4
    )
    episodes.step(action(episodes, Op.WAIT))
    entry, loss = episodes.losses[0].tolist()
    assert episodes.now.quality.item() == pytest.approx(100 * (1 - loss / entry), abs=1e-4)
    assert episodes.train_quality.item() == pytest.approx(100 * (1 - episodes.now.train_loss.item() / entry), abs=1e-4)
    assert episodes.facts.classes == 0 and env.setup.task.quality_name == "fall in loss (%)"


def test_a_policy_reads_each_cost_by_its_blueprints_name():
    ours, theirs = (small_env(f"actions.blueprints={names}") for names in ("[mixer,norm,depthwise]", "[norm,mixer]"))
    policy = Tamiyo(PolicySpec.of(ours.config.policy, [ours.setup.catalog]))
    costs = []
    for env in (ours, theirs):
        policy.adapt_to(env.setup.catalog.names)
        costs.append(policy.read(env.start(env.instances("train", [0])).observe().features).costs)
    assert costs[0].all() and costs[1][..., :2].equal(costs[0][..., :2]) and not costs[1][..., 2].any()


def test_a_policy_can_ignore_all_that_tells_tasks_apart():
    env = small_env(f"policy.ignore_features=[blueprint_costs,{','.join(TASK_FEATURES)}]")
    policy = Tamiyo(PolicySpec.of(env.config.policy, [env.setup.catalog]))
    rollout = collect(env, policy, env.instances("train", range(2)))
    policy.learn_scales(rollout.features)
    blind = replace(rollout.features, task=rollout.features.task + 1, costs=rollout.features.costs + 1)
    ours, theirs = (policy(policy.read(each), replayed(rollout.decision.action)) for each in (rollout.features, blind))
    assert ours[0].log_prob.equal(theirs[0].log_prob) and ours[1].equal(theirs[1])


def test_an_unknown_feature_counts_as_its_mean():
    normalizer = Normalizer(["log_examples"])
    normalizer.update(torch.tensor([[2.0], [4.0]]))
    normalizer.update(torch.tensor([[torch.nan]]))
    assert normalizer.mean.item() == 3 and normalizer(torch.tensor([torch.nan])).item() == 0


def test_sensors_against_known_answers():
    torch.manual_seed(0)
    gradient = torch.randn(1, 4, 6, 2000)
    gradient[:, :, ::2] = 0
    one_signal = torch.randn(1, 1, 1, 2000).expand(1, 4, 6, -1)
    moments = Moments.of(one_signal, gradient, 2 * gradient, change=-gradient / 0.3, penalty=0.15)
    read = dict(zip(SENSORS, sensors_of(torch.stack(moments, -1), 0.15)[0].tolist(), strict=True))
    expected = {"effective_rank": 1 / 4, "neighbour_correlation": 1, "gradient_coverage": 0.5, "seed_fit": 1}
    expected |= {"position_dependence": 0, "gradient_leak": np.log(2), "gradient_neighbour_correlation": 0}
    assert {name: read[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_every_feature_is_documented():
    page = (Path(__file__).parents[1] / "docs" / "observations.md").read_text()
    families = ("loss_lag_", "accuracy_lag_", "last_op_", "stage_", "kind_", "blend_")
    for name in (name for names in FEATURES.values() for name in names):
        assert f"`{name}`" in page or any(name.startswith(f) and f"`{f}*`" in page for f in families), name


def test_the_gymnasium_api():
    env = small_env()
    assert isinstance(env, VectorEnv)
    observation, info = env.reset(seed=3)
    assert env.observation_space.contains(observation) and info["op_mask"].shape == (4, 6)
    assert np.array_equal(observation["features"][0], observation["features"][1])  # one group
    assert not np.array_equal(observation["features"][0], observation["features"][2])

    illegal = env.step(action(env.episodes, Op.FOSSILIZE).numpy())[0]["features"][0]
    assert (
        illegal[BASE_FEATURES.index("last_action_success")] == 0 and illegal[BASE_FEATURES.index("last_op_wait")] == 1
    )
    env.action_space.seed(0)
    ends = [env.step(env.action_space.sample())[2].all() for _ in range(9)]
    assert ends == [False] * 8 + [True]
    after, reward, terminated, *_ = env.step(env.action_space.sample())
    assert not reward.any() and not terminated.any() and not np.array_equal(after["features"], observation["features"])
    assert np.array_equal(env.reset(seed=3)[0]["features"], observation["features"])


def test_reset_takes_a_plan_whose_seeds_start_as_fossils():
    env = small_env()
    plan = [PlannedSeed(site="block2", blueprint="mixer", blend="gate", alpha=0.5)]
    env.reset(options={"plan": plan})
    assert env.episodes.state.stage[0].tolist() == [Stage.DORMANT, Stage.FOSSILIZED, Stage.DORMANT]
    assert env.episodes.plan(0) == plan and (env.episodes.standing.rent > 0).all()


def test_a_plan_above_the_total_budget_is_refused():
    plan = [PlannedSeed(site=site, blueprint="conv_light") for site in ("block1", "block2")]
    with pytest.raises(EsperError, match="544 parameters, above the budget of 300"):
        small_env("env.param_budget=300").reset(options={"plan": plan})
