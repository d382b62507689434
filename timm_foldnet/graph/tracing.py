"""From a model's operations to its graph.

Sums and concatenations are the edges. Any other operation belongs with its readers if they all belong together,
which gathers an unbranched run into one group, and with it the branches that meet in a product: a gate, or attention.
A group that holds weights is a node. One that holds none passes on whatever it reads.
"""

from collections import defaultdict
from os.path import commonprefix
from typing import Any

from timm_foldnet.graph.recording import Example, Operation, record


def trace(model: Any, example: Example = None) -> tuple[list[list[int]], list[str]]:
    """Each node's in-neighbours, in topological order, and its name."""
    operations = record(model, example)
    in_products = _inside_products(operations)
    joins = [joining and index not in in_products for index, joining in enumerate(_real_joins(operations))]
    members: dict[int, list[int]] = {}
    for index, last in sorted(_groups(operations, joins).items()):
        members.setdefault(last, []).append(index)

    parents: list[list[int]] = [[]]
    names, terms = ["input"], {0: {0}}  # terms: the nodes whose outputs each group's result is made of
    for last in sorted(members.keys() - {0}):
        read = {source for index in members[last] for source in operations[index].inputs} - set(members[last])
        terms[last] = set().union(*(terms[source] for source in read))
        weights = set().union(*(operations[index].weights for index in members[last] if not joins[index]))
        if weights or (last == len(operations) - 1 and len(terms[last]) > 1):
            parents.append(sorted(terms[last]))
            names.append(_name(weights))
            terms[last] = {len(parents) - 1}
    if sum(0 in sources for sources in parents) == 1:  # the input is a node only where it branches
        return [[source - 1 for source in sources if source] for sources in parents[1:]], names[1:]
    return parents, names


def _real_joins(operations: list[Operation]) -> list[bool]:
    """A sum or concatenation of weightless views of one tensor, such as x - mean(x), joins nothing."""
    origins: list[int] = []
    joins = []
    for index, operation in enumerate(operations):
        found = {origins[source] for source in operation.inputs}
        joins.append(operation.joins and len(found) > 1)
        origins.append(found.pop() if len(found) == 1 and not operation.weights else index)
    return joins


def _inside_products(operations: list[Operation]) -> set[int]:
    """The operations between a fork and the product in which all its branches end, such as the sums in a gate."""
    forks, readers = [0], defaultdict(set)
    for index, operation in enumerate(operations):
        for source in operation.inputs:
            readers[source].add(index)
    inside: set[int] = set()
    for index, operation in enumerate(operations[1:], 1):
        behind = set(operation.inputs)  # walk back to the last operation that every path to this one crosses
        while len(behind) > 1:
            behind.add(forks[latest := max(behind)])
            behind.remove(latest)
        forks.append(min(behind, default=0))
        if len(operation.inputs) > 1 and not operation.joins:
            between = set(operation.inputs)
            for earlier in range(index - 1, forks[-1], -1):
                between.update(operations[earlier].inputs if earlier in between else ())
            between.discard(forks[-1])
            if all(readers[earlier] - {index} <= between for earlier in between):
                inside |= between
    return inside


def _groups(operations: list[Operation], joins: list[bool]) -> dict[int, int]:
    """The last operation of each one's group. Those that no output depends on are left out."""
    readers: dict[int, set[int]] = {len(operations) - 1: set()}
    groups = {}
    for index in reversed(range(len(operations))):
        if index in readers:
            only = min(readers[index]) if len(readers[index]) == 1 else None
            groups[index] = index if only is None or joins[only] or joins[index] or index == 0 else only
            for source in operations[index].inputs:
                readers.setdefault(source, set()).add(groups[index])
    return groups


def _name(weights: set[str]) -> str:
    """The module that holds all the weights, with the parts of it that they are in if there are only a few."""
    paths = sorted(name.split(".")[:-1] or [name] for name in weights)
    shared = commonprefix(paths)  # noqa: RUF071 (these are lists of words)
    parts = sorted({path[len(shared)] for path in paths if len(path) > len(shared)})
    listed = "+".join(parts if len(parts) <= 3 else [*parts[:2], "more"])
    return ".".join(filter(None, (*shared, listed))) or "output"
