"""Joining a host's fragment and its seeds' into one program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from esper.compiled.format import ABSENT, OP, Kind, Tapped, Wanted
from esper.compiled.ops import Buffer, Fragment, Index, Joint, Op, Value
from esper.growth.sites import Kind as SiteKind
from esper.growth.sites import Site


class Place(NamedTuple):
    """A buffer in a program, as an OPERAND."""

    value: int = 0
    gradient: int = 0
    rows: int = 0
    wanted: int = Wanted.NEVER


@dataclass
class Part:
    """A seed, as the linker sees it."""

    branch: Callable[[Joint], Fragment]
    is_blended: bool
    learned: frozenset[int]  # the offsets of the weights that get a gradient


@dataclass
class Program:
    ops: np.ndarray  # of OP
    rows: int
    input: Place
    output: Place
    probes: list[int]  # for each owner, its first BLEND
    couples_examples: bool  # so that a minibatch has to be run at once
    used: list[set[int]]  # for each owner, the offsets of the weights that have a part in it
    counted: list[list[str]]  # for each owner
    sources: list[Op] = field(repr=False)  # they hold the tables that the records point to


def link(
    host: Fragment, learned: frozenset[int], seeds: Sequence[Part | None], sites: Sequence[Site] | None, leak: float
) -> Program:
    """With `sites`, the program has taps for the sensors."""
    linker = _Linker(seeds, sites, leak)
    given = linker.allocate(host.input.buffer, Wanted.NEVER)
    output = linker.add(host, 0, learned, given)
    couples = any(op.kind is Kind.BATCH_NORM and op.variant for op in linker.sources)
    ops = np.array(linker.records, OP)
    return Program(ops, linker.rows, given, output, linker.probes, couples, linker.used, linker.counted, linker.sources)


class _Linker:
    def __init__(self, seeds: Sequence[Part | None], sites: Sequence[Site] | None, leak: float) -> None:
        self.seeds, self.sites, self.leak = seeds, sites, leak
        self.rows, self.probes = 0, [ABSENT] * (1 + len(seeds))
        self.records: list[tuple[object, ...]] = []
        self.sources: list[Op] = []
        self.used: list[set[int]] = [set() for _ in self.probes]
        self.counted: list[list[str]] = [[] for _ in self.probes]

    def allocate(self, buffer: Buffer, wanted: int) -> Place:
        start, self.rows = self.rows, self.rows + 1 + buffer.rows + buffer.spare
        return Place(start, start, buffer.rows, wanted)

    def add(self, fragment: Fragment, owner: int, learned: frozenset[int], given: Place) -> Place:
        places: dict[Buffer | None, Place] = {None: Place(), fragment.input.buffer: given}
        self.counted[owner] += fragment.counted
        for op in fragment.ops:
            if isinstance(op, Joint):
                places[op.grown] = self._join(op, places[op.features.buffer], places[op.source.buffer])
                continue
            a, b, learns = places[op.a], places[op.b], op.weight in learned or op.bias in learned
            places[op.out] = self.allocate(op.out, Wanted.ALWAYS if learns else max(a.wanted, b.wanted))
            self._emit(op, owner, a, b, places[op.out], learns)
            self.used[owner].update((op.weight, op.bias))
        return places[fragment.output.buffer]

    def _emit(self, op: Op, owner: int, a: Place, b: Place, out: Place, learns: bool = False) -> None:
        self.records.append((*op.fixed_fields, owner, learns, a, b, out, op.p, op.q, op.slope))
        self.sources.append(op)

    def _join(self, joint: Joint, features: Place, source: Place) -> Place:
        seed, owner = self.seeds[joint.slot], 1 + joint.slot
        grown = features = features._replace(wanted=max(features.wanted, Wanted.FOR_SENSORS))
        self._tap(joint, Tapped.FEATURES, joint.features, features)
        self._tap(joint, Tapped.GRADIENT_BEFORE, joint.features, features)
        if seed is not None:
            source = features if joint.branch is None else source
            fragment = seed.branch(joint)
            change = self.add(fragment, owner, seed.learned, source if seed.is_blended else self._shield(joint, source))
            self._tap(joint, Tapped.CHANGE, fragment.output, change)
            kind, whole = Kind.BLEND if seed.is_blended else Kind.RELEASE, joint.features
            if (op := joint.ops.get((kind, fragment.output))) is None:
                op = Op(kind, joint.grown, None, whole.table_for(whole), None, fragment.output.table_for(whole))
                joint.ops[kind, fragment.output] = op
            if seed.is_blended:
                grown = self.allocate(joint.grown, Wanted.ALWAYS)
                self.probes[owner] = len(self.records) if self.probes[owner] == ABSENT else self.probes[owner]
            else:
                grown = features._replace(wanted=Wanted.ALWAYS)
            self._emit(op, owner, features if seed.is_blended else Place(), change, grown)
        self._tap(joint, Tapped.GRADIENT, joint.features, grown)
        return grown

    def _shield(self, joint: Joint, source: Place) -> Place:
        """An isolated seed's input: the same values, with a gradient that reaches the host only by the leak."""
        if not self.leak:
            return source._replace(wanted=Wanted.NEVER)
        shielded = self.allocate(joint.source.buffer, source.wanted)._replace(value=source.value)
        self._emit(Op(Kind.LEAK, joint.source.buffer, p=self.leak), 1 + joint.slot, source, Place(), shielded)
        return shielded

    def _tap(self, joint: Joint, tapped: Tapped, value: Value, place: Place) -> None:
        if self.sites is not None and joint.branch in (None, self.sites[joint.slot].watched_pair):
            if (key := (Kind.TAP, tapped, value)) not in joint.ops:
                table = _by_channel(value.index, self.sites[joint.slot])
                joint.ops[key] = Op(Kind.TAP, value.buffer, None, table, variant=tapped)
            self._emit(joint.ops[key], 1 + joint.slot, place, Place(), place)


def _by_channel(index: Index, site: Site) -> Index:
    return (index if site.kind is SiteKind.FEATURE_MAP else np.moveaxis(index, -1, 0)).ravel()
