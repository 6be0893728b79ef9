"""The autograd graph of one forward pass."""

from collections.abc import Collection
from typing import Any

Node = Any


class Graph:
    """The operations behind `root`, numbered so that each comes after its inputs."""

    def __init__(self, root: Node) -> None:
        self.inputs: dict[Node, list[Node]] = {}
        pending = [root] if root else []
        while pending:
            if (node := pending.pop()) not in self.inputs:
                # A node with no inputs of its own stands for a parameter.
                self.inputs[node] = [source for source, _ in node.next_functions if source and source.next_functions]
                pending += self.inputs[node]
        heights: dict[Node, int] = {}
        for node in self._ordered(root):
            heights[node] = 1 + max((heights[source] for source in self.inputs[node]), default=0)
        # With the longest path first, a short side branch lies just before the operation that uses it.
        for sources in self.inputs.values():
            sources.sort(key=lambda source: -heights[source])
        self.place = {node: number for number, node in enumerate(self._ordered(root))}

    def _ordered(self, root: Node) -> list[Node]:
        # Not recursive, as a deep host would overflow Python's stack.
        order, seen, stack = [], {root}, [(root, iter(self.inputs[root]))] if root else []
        while stack:
            source = next((source for source in stack[-1][1] if source not in seen), None)
            if source is None:
                order.append(stack.pop()[0])
            else:
                seen.add(source)
                stack.append((source, iter(self.inputs[source])))
        return order

    def bypasses(self, node: Node) -> int:
        """How many values are made before `node` and used after it."""
        here, place = self.place[node], self.place
        later = (user for user in self.inputs if place[user] > here)
        return sum(place[source] < here for user in later for source in self.inputs[user])

    def between(self, start: Node, end: Node) -> set[Node]:
        """`end`, and the operations behind it that come after `start`."""
        found: set[Node] = set()
        pending = [end] if start in self.place and end in self.place else []
        while pending:
            if (node := pending.pop()) not in found and self.place[node] > self.place[start]:
                found.add(node)
                pending += self.inputs[node]
        return found

    def nearest(self, nodes: Collection[Node]) -> list[Node]:
        """Those of `nodes` from which a way leads to the root through none of the others."""
        reached = set(list(self.place)[-1:])
        for node in reversed(self.place):
            if node in reached and node not in nodes:
                reached.update(self.inputs[node])
        return [node for node in nodes if node in reached]

    def has(self, operation: str) -> bool:
        return any(operation in node.name() for node in self.inputs)
