"""A warm start: before PPO, the policy learns to imitate a search's best schedule for each type of instance.

The search was told each training instance's traits. The policy is not, and has to infer them from what it observes.
"""

from dataclasses import replace

import torch

from esper.analysis.controls import find_tuned
from esper.config import RunConfig
from esper.controllers.sampling import replayed
from esper.controllers.schedule import FixedSchedules
from esper.controllers.tamiyo import Tamiyo
from esper.env.observations import Observation
from esper.env.vector import GrowthEnv
from esper.errors import EsperError
from esper.randomness import generator


def imitate(env: GrowthEnv, policy: Tamiyo, config: RunConfig) -> int:
    """Trains the policy and its normalizers. Returns the env steps spent."""
    settings, task = config.warm_start, env.setup.task
    teacher = find_tuned(config, "teacher", settings.teacher)
    if teacher is None or teacher.by_traits is None:
        raise EsperError(
            "There is no teacher for this task, slot count and episode length. Run esper.tune control=teacher and "
            "pass warm_start.teacher=DIR, or set warm_start.rollouts=0."
        )
    seen, taken = [], []
    for number in range(settings.rollouts):
        # Negative, so that PPO meets none of these instances again.
        instances = env.instances("train", range(-(number + 1) * env.num_envs, -number * env.num_envs))
        controller = FixedSchedules([teacher.by_traits[" ".join(task.traits(each))] for each in instances])
        controller.reset(episodes := env.start(instances))
        observations, actions = [], []
        while not episodes.done:
            observations.append(episodes.observe())
            actions.append(controller.act(episodes))
            episodes.step(actions[-1])
        seen.append(Observation.stack(observations, 1))
        taken.append(torch.stack(actions, 1))

    observation = Observation.cat(seen)
    policy.adapt_to(env.setup.catalog.names)
    policy.learn_scales(observation)
    inputs = policy.read(observation)
    action, draw = torch.cat(taken).to(inputs.base.device), generator(config.seed, "imitation")
    optimizer = torch.optim.Adam(policy.parameters(), config.ppo.lr)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, settings.updates)
    for _ in range(settings.updates):
        episodes_drawn = torch.randint(len(action), (32,), generator=draw)
        batch = inputs[episodes_drawn]
        # Noise keeps it from learning a few hundred instances by heart.
        batch = replace(batch, sites=batch.sites + 0.1 * torch.randn(batch.sites.shape, generator=draw).to(batch.sites))
        decision = policy(batch, replayed(action[episodes_drawn]))[0]
        # The entropy bonus leaves PPO something to explore.
        loss = -(decision.log_prob + settings.entropy_coef * decision.entropy).sum(-1).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), config.ppo.max_grad_norm)
        optimizer.step()
        schedule.step()
    return action.shape[0] * action.shape[1]
