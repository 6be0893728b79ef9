"""One architecture, lowered: its fragments, its seeds', and the programs that are made of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from esper.common.settings import SeedRules
from esper.compiled.format import LANES, PROGRAM, SENSOR
from esper.compiled.linking import Part, Place, Program, link
from esper.compiled.ops import Fragment, Joint, Unsupported
from esper.compiled.tracing import lower_host, lower_seed
from esper.compiled.weights import Layout
from esper.growth.catalog import Catalog
from esper.growth.hosts import copy_of
from esper.growth.isolation import LEAK
from esper.growth.sensors import examples_read
from esper.growth.sites import Role
from esper.growth.widening import is_hidden

_READ_AT_ONCE = 2**22  # input values
_PROGRAMS_KEPT = 1024
_MAX_TILES = 4  # in a pass, unless BatchNorm needs the whole minibatch


class Held(NamedTuple):
    """What a program needs to know of a slot's seed."""

    blueprint: int
    blend: int
    is_blended: bool


@dataclass
class Plan:
    """A program, with all that is needed to run it."""

    program: Program
    record: bytes  # a PROGRAM
    scratch_rows: int
    learns: list[np.ndarray | None]  # for each owner's segments
    tables: tuple[np.ndarray, ...]  # which the record points to


class SeedDesign:
    def __init__(self, catalog: Catalog, slot: int, blueprint: int, blend: int) -> None:
        self._seed = catalog.build(slot, blueprint, blend, 0)
        self.name, self.layout = catalog.names[blueprint], Layout(self._seed)
        self.is_widening = catalog.sites[slot].role is Role.WIDTH
        self._fragments: dict[tuple[object, ...], Fragment] = {}

    def learned(self, is_blended: bool) -> frozenset[int]:
        return _learned(self.layout, only_outputs=self.is_widening and not is_blended)

    def branch(self, trains: bool, joint: Joint) -> Fragment:
        source = joint.source
        key = trains, joint.branch, source.buffer.rows, source.index.shape, source.index.tobytes()
        if key not in self._fragments:
            try:
                self._fragments[key] = lower_seed(self._seed.train(trains), self.layout, joint.branch, source.like())
            except Unsupported as error:
                raise Unsupported(f"the blueprint {self.name} cannot be compiled, as {error}") from None
        if self._fragments[key].output.index.shape != joint.features.index.shape:
            raise Unsupported(f"the blueprint {self.name} does not give the shape of its slot in this host")
        return self._fragments[key]


def _learned(layout: Layout, only_outputs: bool = False) -> frozenset[int]:
    segments = zip(layout.parameter_names, layout.segments.tolist(), strict=True)
    return frozenset(
        at for name, (at, _, _, learns, _) in segments if learns and not (only_outputs and is_hidden(name))
    )


class Design:
    def __init__(
        self, host: nn.Module, objective: Callable[..., Tensor], batch: Any, catalog: Catalog, rules: SeedRules
    ) -> None:
        """`host` is in the modes in which it trains, and is left alone. `objective(host, batch)` is its loss."""
        if not all(isinstance(part, Tensor) for part in batch) or batch[0].dtype != torch.float32 or batch[0].ndim < 2:
            raise Unsupported("a batch is not one float32 tensor of inputs and one of targets")
        self.catalog, self.rules, self.objective = catalog, rules, objective
        self.examples_at_once, self._targets = max(_READ_AT_ONCE // batch[0][0].numel(), 1), batch[1][0].numel()
        host, self._fragments = copy_of(host), {}
        try:
            self.layout = Layout(host)
            self._fragments[True], self.loss = lower_host(host, self.layout, objective, batch, catalog.sites)
            self._fragments[False], _ = lower_host(host.eval(), self.layout, objective, batch, catalog.sites)
        except Unsupported as error:
            raise Unsupported(f"the host cannot be compiled, as {error}") from None
        self._seeds = _SEED_DESIGNS.setdefault(catalog, {})
        self.plan = lru_cache(_PROGRAMS_KEPT)(self._plan)

    def seed(self, slot: int, blueprint: int, blend: int) -> SeedDesign:
        if (key := (slot, blueprint, blend)) not in self._seeds:
            self._seeds[key] = SeedDesign(self.catalog, *key)
        return self._seeds[key]

    def _plan(self, held: Sequence[Held | None], trains: bool, batch_size: int) -> Plan:
        """In validation `batch_size` is 0, and isolated seeds are not in `held`."""
        fragment, layouts = self._fragments[trains], [self.layout]
        parts: list[Part | None] = []
        for slot, each in enumerate(held):
            seed = each and self.seed(slot, each.blueprint, each.blend)
            parts.append(
                each and seed and Part(partial(seed.branch, trains), each.is_blended, seed.learned(each.is_blended))
            )
            layouts.append(seed and seed.layout)
        learned = [_learned(self.layout), *(part.learned if part else frozenset() for part in parts)]
        program = link(fragment, learned[0], parts, self.catalog.sites if trains else None, LEAK[self.rules.isolation])
        target = Place(program.rows, program.rows, self._targets)
        rows = program.rows + 1 + target.rows

        # Few tiles stay in the cache. Many share the cost of summing each weight's gradient over the lanes.
        has_few_rows = sum(layout.size for layout in layouts if layout) > 2 * rows
        tiles = _tiles(batch_size or _MAX_TILES * LANES)
        tiles = tiles if program.couples_examples else min(tiles, _MAX_TILES if has_few_rows and trains else 1)
        if program.couples_examples and not trains:
            raise Unsupported("it has a BatchNorm that uses the batch's statistics in eval mode")
        scratch_rows = 1 + tiles + 2 * tiles * rows + rows // (4 * LANES) + 1
        sensors = np.zeros(len(held) * trains, SENSOR)
        shapes = {op.slot: op.features.index for op in fragment.ops if self._is_watched(op)}
        for slot in range(len(sensors)):
            if slot not in shapes:
                raise Unsupported(f"the host never runs its slot {self.catalog.sites[slot].name}")
            size, width = shapes[slot].size, self.catalog.sites[slot].width
            examples = min(examples_read(size), batch_size)
            sensors[slot] = scratch_rows, width, size // width, examples
            scratch_rows += 4 * _tiles(examples) * size

        job, outputs = np.zeros((), PROGRAM), np.ascontiguousarray(fragment.output.index.ravel(), np.int32)
        fields = {"trains": trains, "ops": program.ops.ctypes.data, "op_count": len(program.ops), "rows": rows}
        fields |= {"owner_count": len(layouts), "sensors": sensors.ctypes.data, "sensor_count": len(sensors)}
        fields |= {"tiles": tiles, "loss": self.loss, "output_table": outputs.ctypes.data, "outputs": len(outputs)}
        fields |= {"input": program.input, "target": target, "output": program.output}
        for name, value in (fields | {"penalty": self.rules.output_penalty}).items():
            job[name] = value
        learns = [
            layout and np.array([at in wanted and at in used for at in layout.segments["offset"].tolist()])
            for layout, wanted, used in zip(layouts, learned, program.used, strict=True)
        ]
        return Plan(program, job.tobytes(), scratch_rows, learns, (sensors, outputs))

    def _is_watched(self, op: object) -> bool:
        return isinstance(op, Joint) and op.branch in (None, self.catalog.sites[op.slot].watched_pair)


# Architectures with the same sites share their seeds' fragments.
_SEED_DESIGNS: WeakKeyDictionary[Catalog, dict[tuple[int, int, int], SeedDesign]] = WeakKeyDictionary()


def _tiles(examples: int) -> int:
    return -(-examples // LANES)
