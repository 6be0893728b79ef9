"""The flat rows of `result.history`, one for each step."""

from typing import Any

from esper.growth.course import Course
from esper.lifecycle.state import Stage

Row = dict[str, Any]


def row_of(course: Course, loss: float, quality: float, train_loss: float | None, rolled_back: bool) -> Row:
    state = course.state[0]
    row: Row = {
        "step": course.steps,
        "train_loss": train_loss,
        "loss": loss,
        "quality": quality,
        "score": (course.now.quality - course.rent(course.added_parameters)).item(),
        "seeds": int(state.blended.sum()),
        "added_params": int(course.added_parameters),
        "rolled_back": rolled_back,
    }
    columns = (state.stage, state.blueprint, state.alpha, course.ledger.contribution[0])
    for site, *values in zip(course.catalog.sites, *(column.tolist() for column in columns), strict=True):
        stage, blueprint, alpha, contribution = values
        row[f"stage/{site.name}"] = Stage(stage).name
        row[f"blueprint/{site.name}"] = course.catalog.names[blueprint] if blueprint >= 0 else None
        row[f"alpha/{site.name}"], row[f"contribution/{site.name}"] = alpha, contribution
    return row
