"""`esper.apply`: `esper.grow` for a configured task, with an ungrown twin to compare against."""

import torch
from rich.console import Console
from rich.progress import Progress

from esper.analysis.lives import timeline
from esper.common.files import write_json
from esper.config.job import Job
from esper.config.loading import build
from esper.config.schema import ApplyConfig
from esper.controllers.base import Controller
from esper.controllers.simple import NoGrowth
from esper.env.episodes import Episodes, Moment, play
from esper.env.vector import GrowthEnv
from esper.reporting.page import write_report
from esper.reporting.run_folder import FORMAT
from esper.user.result import Result


def apply(config: ApplyConfig, job: Job) -> None:
    def finish(episodes: Episodes) -> tuple[Moment, float]:
        return Moment.stack(episodes.history, 1)[0], episodes.measure_whole("test")[1][0, 0].item()

    with GrowthEnv(config) as env:
        if config.checkpoint is None and config.controller:
            controller = build("controller", config.controller)
        else:
            controller = env.controller(config.checkpoint or ("tamiyo" if "controller" in job.typed_keys else None))
        result = grow_one(env, controller, progress=True)
        result.save(job.folder)  # first, since it works for any model
        grown, test_quality = finish(env.episodes)
        twin, ungrown = finish(play(env.start(env.episodes.instances), NoGrowth()))
        result.ungrown, result.ungrown_loss = env.episodes.now.quality.item(), env.episodes.now.loss.item()
    write_json(
        job.folder / "summary.json", result.summary() | {"test_quality": test_quality, "ungrown_test_quality": ungrown}
    )
    write_json(
        job.folder / "diagnostics.json", {"format": FORMAT, "timeline": timeline(grown, twin, env.setup.catalog)}
    )
    write_report([job.folder], job.folder / "report.html")
    result.export(job.folder / "model.pt2")
    print(result)
    print(f"Test {result.metric}: {test_quality:.2f}, against {ungrown:.2f} without growth")
    print(f"Files are in {job.folder}")


def grow_one(env: GrowthEnv, controller: Controller, progress: bool) -> Result:
    """Afterwards `env.episodes` still holds the episode."""
    task = env.setup.task
    episodes = env.start(env.instances("train", [0]))
    entry, quality_before = episodes.measure_whole()
    with Progress(console=Console(stderr=True), disable=not progress, transient=True) as bar:
        row = bar.add_task("growing", total=episodes.length)

        def on_step() -> None:
            status = f"step {episodes.steps}/{episodes.length}  quality {episodes.now.quality[0]:.1f}"
            status += f"  seeds {episodes.state.active.sum()}"
            bar.update(row, advance=1, description=status)
            if progress and not bar.console.is_terminal:
                bar.console.print(status, highlight=False)

        play(episodes, controller, on_step)

    # Fossils were last probed long ago, so every contribution is measured afresh.
    blended, plan = episodes.state.blended[0], episodes.plan(0)
    contributions = torch.zeros(0)
    if plan:
        quality = episodes.measure_whole(probe=episodes.state.blended)[1][0]
        contributions = (quality[0] - quality[1:])[blended]
    costs = episodes.seed_parameters[0, blended]
    return Result(
        model=task.package(episodes.deliver(0)),
        plan=plan,
        seeds=[
            seed.model_dump() | {"contribution": gain, "parameters": cost}
            for seed, gain, cost in zip(plan, contributions.tolist(), costs.tolist(), strict=True)
        ],
        sites=env.setup.sites,
        metric=task.quality_name,
        quality_before=quality_before[0, 0].item(),
        quality=episodes.now.quality[0].item(),
        loss_before=entry.loss[0, 0].item(),
        loss=episodes.now.loss[0].item(),
        host_params=int(episodes.facts.parameters[0]),
        added_params=int(episodes.added_parameters[0]),
        rollbacks=int(Moment.stack(episodes.history, 1).rolled_back.sum()),
        step=episodes.steps,
        example=task.example_call(),
        metadata=task.metadata(),
    )
