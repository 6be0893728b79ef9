"""`esper.apply`: `esper.grow` for a configured task, with an ungrown twin to compare against."""

from esper.analysis.lives import timeline
from esper.cli.api import grow_one
from esper.common.files import write_json
from esper.config.job import Job
from esper.config.loading import build
from esper.config.schema import ApplyConfig
from esper.controllers.simple import NoGrowth
from esper.env.episodes import Episodes, Moment, play
from esper.env.vector import GrowthEnv
from esper.reporting.page import write_report
from esper.reporting.run_folder import FORMAT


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
