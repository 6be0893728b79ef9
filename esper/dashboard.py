"""Create the W&B workspace: `python -m esper.dashboard --entity TEAM`."""

import argparse
import os
import re
from importlib.util import find_spec
from typing import Any

from esper.cli.launching import launch
from esper.common.errors import missing_extra
from esper.reporting.metrics import METRICS, SECTIONS
from esper.reporting.wandb_account import require_key


def build_workspace(entity: str, project: str) -> Any:
    """Building needs no account; saving does."""
    if not find_spec("wandb_workspaces"):
        raise missing_extra("dashboard")
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    from wandb_workspaces import workspaces
    from wandb_workspaces.reports import v2 as panels

    def panel(name: str) -> Any:
        if "*" in name:
            return panels.LinePlot(
                title=name, x="env_steps", metric_regex="^" + ".*".join(map(re.escape, name.split("*"))) + "$"
            )
        return panels.LinePlot(title=name, x="env_steps", y=[name])

    sections = [
        workspaces.Section(name=section, panels=[panel(m.name) for m in METRICS if m.section == section], is_open=True)
        for section in SECTIONS
    ]
    return workspaces.Workspace(entity=entity, project=project, name="Esper", sections=sections)


def main() -> None:
    parser = argparse.ArgumentParser("python -m esper.dashboard", description=__doc__)
    parser.add_argument("--entity", help="the W&B user or team to save it to; without one, it is only listed")
    parser.add_argument("--project", default="esper")
    arguments = parser.parse_args()
    workspace = build_workspace(arguments.entity or "", arguments.project)
    for section in workspace.sections:
        print(f"{section.name}: {', '.join(panel.title for panel in section.panels)}")
    if arguments.entity:
        require_key()
        print(f"Saved at {workspace.save().url}")
    else:
        print("Nothing was uploaded. Pass --entity to save this workspace to W&B.")


if __name__ == "__main__":
    launch(main)
