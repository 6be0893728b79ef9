"""A batch of episodes: a course of growth, with an engine that trains its hosts and rewards that judge it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse

import torch
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.records import Record
from esper.controllers.base import Controller, ask
from esper.env.rewards import Reward, Standing, Transition
from esper.env.setup import Setup
from esper.growth.course import Course, percent_fall
from esper.growth.facts import Facts
from esper.growth.ledger import Measurement
from esper.growth.observation import Observation
from esper.growth.plan import Plan
from esper.growth.reports import Report, Validation
from esper.lifecycle.state import SlotState
from esper.tasks.base import Instance, Split


@dataclass
class Moment(Record):
    """What is kept of each step."""

    state: SlotState
    standing: Standing
    rolled_back: Tensor  # [env]


class Episodes(Course):
    """One episode for each instance, side by side. An engine serves one such batch at a time."""

    def __init__(self, setup: Setup, instances: Sequence[Instance], plans: Sequence[Plan] | None = None) -> None:
        self.setup, self.instances, self.engine = setup, list(instances), setup.engine
        hosts, random_seeds = [setup.architectures.of(each) for each in instances], [each.seed for each in instances]
        facts = Facts.cat(
            [
                Facts.of_one(host.parameters, host.budget, setup.task.train_examples(instance), host.classes)
                for host, instance in zip(hosts, instances, strict=True)
            ]
        )
        super().__init__(setup.config.growth, [host.catalog for host in hosts], facts, random_seeds, plans)
        self._host_flops = torch.tensor([host.flops for host in hosts], dtype=torch.float64)
        self._rate_scales = torch.tensor([setup.task.rate_scale(each) for each in instances])[:, None]
        self._has_accuracy = torch.tensor([setup.task.by_accuracy(each) for each in instances])[:, None]
        self._all_accuracy = bool(self._has_accuracy.all())
        self.host_flops, self.seed_flops = torch.zeros(2, self.count, dtype=torch.float64)  # spent so far
        self._ungrown_flops = torch.ones_like(self.host_flops)

        report = self.engine.reset(self.instances, self.seeds)
        if not report.validation.loss.isfinite().all():
            raise EsperError("The validation loss is not finite before any training. Check the data and the model.")
        # The losses from which a fall is measured. A split gets its own when it is first read, and not before.
        self._entry_loss, self._reference = report.validation.loss[:, 0], dict[Split, Tensor]()
        self.begin(self._measure(report, "monitor"), self._train_quality(report))
        self.history: list[Moment] = []
        self._keep_moment("monitor", rolled_back=~self.last_success)

    @property
    def standing(self) -> Standing:
        return self.history[-1].standing

    def observe(self) -> Observation:
        return Observation.of(self)

    def step(self, action: Tensor) -> Reward:
        """Act, train, check, reward. `action` is `[env, head]`."""
        if self.done:
            raise RuntimeError("These episodes have ended.")
        before = self.standing
        self.act(action)
        split: Split = "validation" if self.steps + 1 == self.length else "monitor"
        report = self.engine.step(seeds := self.seeds, self.steps, split)
        self._charge_flops(report, seeds.probe)
        now, train_quality = self._measure(report, split), self._train_quality(report)
        tripped = self.diverged(now)
        if split != "monitor" and tripped.any():  # the earlier losses are of fewer examples, perhaps easier ones
            like_with_like = replace(now, loss=self.measure_whole("monitor")[0].loss[:, 0])
            tripped &= self.diverged(like_with_like) | ~now.loss.isfinite()
        if tripped.any():
            self.roll_back(tripped)
            restored = self.engine.roll_back(self.seeds, tripped, self.steps, split)
            now = now.replaced_where(tripped, self._measure(restored, split))
            train_quality = self._train_quality(restored).where(tripped, train_quality)
        self.record(now, train_quality)
        self._keep_moment(split, tripped)

        score, shaping = self.setup.reward(Transition(before, self.standing, self.done, self.settings.gamma))
        return Reward(score, shaping, -self.setup.config.reward.rollback_penalty * tripped)

    def measure_whole(self, split: Split = "validation", probe: Tensor | None = None) -> tuple[Validation, Tensor]:
        """The models as they stand, and their `[env, 1 + slot]` quality.

        This is the only way to the test data, and only reports take it.
        """
        seeds = replace(self.seeds, probe=torch.zeros_like(self.state.live) if probe is None else probe)
        measured = self.engine.evaluate(seeds, split)
        return measured, self._quality(measured, split)

    def deliver(self, env: int) -> nn.Module:
        return self.engine.deliver(self.seeds, env)

    def _reference_on(self, split: Split) -> Tensor:
        task, reference = self.setup.task, self._entry_loss.clone()
        for instance in filterfalse(task.by_accuracy, set(self.instances)):
            loss = task.reference_loss(instance, split)
            if loss is None and split != "monitor":  # that fall is the quality, so it is taken on the same data
                loss = task.untrained_loss(instance, split)
            if loss is not None:
                reference[[each == instance for each in self.instances]] = loss
        return reference[:, None]

    def _loss_fall(self, loss: Tensor, split: Split) -> Tensor:
        if split not in self._reference:
            self._reference[split] = self._reference_on(split)
        return percent_fall(self._reference[split], loss)

    def _quality(self, validation: Validation, split: Split) -> Tensor:
        if self._all_accuracy:
            return validation.accuracy
        return validation.accuracy.where(self._has_accuracy, self._loss_fall(validation.loss, split))

    def _train_quality(self, report: Report) -> Tensor:
        if self._all_accuracy:
            return report.training.accuracy
        fall = self._loss_fall(report.training.losses.mean(1, keepdim=True), "monitor")
        return report.training.accuracy.where(self._has_accuracy[:, 0], fall[:, 0])

    def _measure(self, report: Report, split: Split) -> Measurement:
        now = Measurement.of(report, self._quality(report.validation, split), self.settings.lifecycle)
        now.movement /= self._rate_scales  # the features measure it against `task.seed_lr`
        return now

    def _charge_flops(self, report: Report, probed: Tensor) -> None:
        # A backward pass costs two forward ones. A probe is priced as a whole forward pass on every engine.
        trained, validated = 3 * report.training.examples, report.validation.examples
        per_seed = self.prices.seed_flops(self.state.blueprint)
        blended = (per_seed * self.state.blended).sum(1)
        probes = probed.sum(1) * (self._host_flops + blended)
        self.seed_flops = self.seed_flops + trained * per_seed.sum(1) + validated * (blended + probes)
        self.host_flops = self.host_flops + (trained + validated) * self._host_flops
        if self.steps == 0:
            self._ungrown_flops = self.length * self.host_flops

    def _keep_moment(self, split: Split, rolled_back: Tensor) -> None:
        added = self.added_parameters / self.facts.parameters, self.seed_flops / self._ungrown_flops
        rent = self.setup.config.reward.rent_for(*added).float()
        loss_fall = self._loss_fall(self.now.loss[:, None], split)[:, 0]
        standing = Standing(self.now.quality, loss_fall, rent, self.state.stage, self.ledger.contribution)
        self.history.append(Moment(self.state, standing, rolled_back))


def play(episodes: Episodes, controller: Controller, on_step: Callable[[], object] = lambda: None) -> Episodes:
    while not episodes.done:
        episodes.step(ask(controller, episodes.observe()))
        on_step()
    return episodes
