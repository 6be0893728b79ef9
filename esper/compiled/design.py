"""One architecture, lowered: its fragments, its seeds', and the programs that are made of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from esper.common.settings import SeedRules
from esper.compiled.format import LANES, PROGRAM, SENSOR, Kind, Tapped
from esper.compiled.linking import Part, Place, Program, link
from esper.compiled.ops import Fragment, Joint, Op, Unsupported
from esper.compiled.tracing import lower_host, lower_seed
from esper.compiled.weights import Layout
from esper.growth.catalog import Catalog
from esper.growth.hosts import copy_of
from esper.growth.isolation import LEAK
from esper.growth.sensors import examples_read
from esper.growth.sites import Role
from esper.growth.widening import is_hidden

_INPUTS = (torch.float32, torch.int64, torch.int32, torch.uint8)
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
    learns: dict[int, np.ndarray]  # for each owner's segments
    tables: tuple[np.ndarray, ...]  # which the record points to


class SeedDesign:
    def __init__(self, catalog: Catalog, slot: int, blueprint: int, blend: int) -> None:
        self._seed = catalog.build(slot, blueprint, blend, 0)
        self.name, self.layout = catalog.names[blueprint], Layout(self._seed)
        self.is_widening = catalog.sites[slot].role is Role.WIDTH
        self._fragments: dict[tuple[object, ...], Fragment] = {}
        self.learned = {True: _learned(self.layout), False: _learned(self.layout, self.is_widening)}  # by `is_blended`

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
        if not all(isinstance(part, Tensor) for part in batch) or batch[0].dtype not in _INPUTS or batch[0].ndim < 2:
            raise Unsupported("a batch is not one tensor of float32 or integer inputs and one of targets")
        self.catalog, self.rules, self.objective = catalog, rules, objective
        self.input_shape, self.target_size = (
            tuple(batch[0][0].movedim(0, -1).shape),
            batch[1][0].numel(),
        )  # as in Examples
        self.examples_at_once = max(_READ_AT_ONCE // batch[0][0].numel(), 1)
        host, self._fragments = copy_of(host), {}
        try:
            self.layout = Layout(host)
            self._fragments[True], self.loss = lower_host(host, self.layout, objective, batch, catalog.sites)
            self._fragments[False], _ = lower_host(host.eval(), self.layout, objective, batch, catalog.sites)
        except Unsupported as error:
            raise Unsupported(f"the host cannot be compiled, as {error}") from None
        self.outputs = self._fragments[True].output.index.shape[-1]
        self.looked_up, self.vocabularies = _tokens(*self._fragments.values())
        self._seeds = _SEED_DESIGNS.setdefault(catalog, {})
        self.plan = lru_cache(_PROGRAMS_KEPT)(self._plan)

    def takes(self, inputs: Sequence[int], targets: int) -> bool:
        """Whether examples with that shape, channels last, and that many targets in all are like the traced ones."""
        return tuple(inputs[1:]) == self.input_shape and targets == inputs[0] * self.target_size

    def seed(self, slot: int, blueprint: int, blend: int) -> SeedDesign:
        if (key := (slot, blueprint, blend)) not in self._seeds:
            self._seeds[key] = SeedDesign(self.catalog, *key)
        return self._seeds[key]

    def _plan(self, held: Sequence[Held | None], trains: bool, batch_size: int) -> Plan:
        """In validation `batch_size` is 0, and isolated seeds are not in `held`."""
        fragment, owners = self._fragments[trains], {0: (self.layout, _learned(self.layout))}
        parts: list[Part | None] = [None] * len(held)
        for slot, each in enumerate(held):
            if each is not None:
                seed = self.seed(slot, each.blueprint, each.blend)
                parts[slot] = part = Part(partial(seed.branch, trains), each.is_blended, seed.learned[each.is_blended])
                owners[1 + slot] = seed.layout, part.learned
        program = link(
            fragment, owners[0][1], parts, self.catalog.sites if trains else None, LEAK[self.rules.isolation]
        )
        target = Place(program.rows, program.rows, self.target_size)
        rows, tiles = program.rows + 1 + target.rows, _tiles(batch_size)
        if program.couples_examples and not trains:
            raise Unsupported("the host has a BatchNorm that uses the batch's statistics in eval mode")
        if not program.couples_examples:
            # One tile stays in the cache. Several share the cost of summing each weight's gradient over the lanes.
            has_few_rows = sum(layout.size for layout, _ in owners.values()) > 2 * rows
            tiles = (min(tiles, _MAX_TILES) if trains else _MAX_TILES) if has_few_rows else 1
        scratch_rows = 1 + tiles + 2 * tiles * rows + rows // (4 * LANES) + 1  # as `kernels.step` lays it out
        sensors, scratch_rows = (
            self._sensors(batch_size, scratch_rows) if trains else (np.zeros(0, SENSOR), scratch_rows)
        )

        outputs = np.ascontiguousarray(fragment.output.index.ravel(), np.int32)
        lists = program.ops.ctypes.data, len(program.ops), sensors.ctypes.data, len(sensors), 1 + len(held)
        loss, places = (self.loss, outputs.ctypes.data, self.outputs), (program.input, target, program.output)
        record = np.array((trains, *lists, rows, tiles, *loss, *places, self.rules.output_penalty), PROGRAM)
        learns = {  # like torch's Adam, it passes over a weight that has no part in the loss
            owner: np.isin(layout.segments["offset"], list(learned & program.used[owner]))
            for owner, (layout, learned) in owners.items()
        }
        return Plan(program, record.tobytes(), scratch_rows, learns, (sensors, outputs))

    def _sensors(self, batch_size: int, first_row: int) -> tuple[np.ndarray, int]:
        """SENSOR for each slot, and the row after their stores."""
        joints = {(op.slot, op.branch): op for op in self._fragments[True].ops if isinstance(op, Joint)}
        records = []
        for slot, site in enumerate(self.catalog.sites):
            joint = joints.get((slot, site.watched_pair if site.pairs else None))
            if joint is None or joint.features.index.size != site.size:
                raise Unsupported(f"the host does not give the features that were found at its slot {site.name}")
            examples = min(examples_read(site.size), batch_size)
            records.append((first_row, site.width, site.size // site.width, examples))
            first_row += len(Tapped) * _tiles(examples) * site.size
        return np.array(records, SENSOR), first_row


# Architectures with the same sites share their seeds' fragments.
_SEED_DESIGNS: WeakKeyDictionary[Catalog, dict[tuple[int, int, int], SeedDesign]] = WeakKeyDictionary()


def _tokens(*fragments: Fragment) -> tuple[np.ndarray, np.ndarray]:
    """The inputs that an embedding looks up, and for each the size of the smallest that does."""
    sizes = np.full(1 + fragments[0].input.buffer.rows, np.inf)
    for op in chain.from_iterable(fragment.ops for fragment in fragments):
        if isinstance(op, Op) and op.kind is Kind.EMBED:
            sizes[op.a_table] = np.minimum(sizes[op.a_table], op.variant)
    looked_up = np.flatnonzero(sizes[1:] < np.inf)
    return looked_up, sizes[1:][looked_up]


def _tiles(examples: int) -> int:
    return -(-examples // LANES)
