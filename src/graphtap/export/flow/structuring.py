"""Turns a control-flow graph into nodes with regions, in which each segment appears once.

Where arms go on to different points, as after a `break`, they yield the number of the next point,
and a later cond tests that.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field, replace
from typing import Any

from graphtap.export.flow import paths
from graphtap.export.flow.paths import PREDICATE, Branch, Point, Segment, Variable
from graphtap.graph import Mode, Node, Region, Value, Varies, targets
from graphtap.graph.ir import all_nodes
from graphtap.graph.trees import leaves

NEXT = Variable("next", int)  # the number of the point that comes next
# Deeper conds come one after another instead. A protobuf cannot nest without limit.
_DEEPEST = 8

_Unit = list[Point]  # one point, or all those of a loop


@dataclass
class _Scope:
    """A region while it is filled."""

    pending: list[Point]  # where the program may be
    units: list[_Unit]  # what belongs in the region and is not there yet, in order
    variables: dict[Variable, Any]
    depth: int = 0
    nodes: list[Node] = field(default_factory=list)


def structured(start: Point, mode: Mode) -> tuple[list[Node], dict[Variable, Any]]:
    """The nodes, and what the variables hold at the end."""
    builder = _Builder(start, mode)
    points = [point for point in builder.numbers if point.successors]
    builder.fill(scope := _Scope([start], _units(points, []), {}))
    return scope.nodes, scope.variables


class _Builder:
    def __init__(self, start: Point, mode: Mode) -> None:
        self.numbers = {point: i for i, point in enumerate(paths.reachable([start]))}
        self._live = paths.live_variables(start)
        self._before = paths.predecessors(self.numbers)
        self._mode = mode

    def fill(self, scope: _Scope) -> None:
        while scope.units:
            unit = scope.units[0]
            here = [point for point in scope.pending if point in unit]
            if not here:
                scope.units.pop(0)
            elif elsewhere := [point for point in scope.pending if point not in unit]:
                place = self._place_of(here[0])
                self._cond(scope, self._is_next(scope, here, place), here, elsewhere, place)
            elif len(scope.units.pop(0)) > 1:
                self._loop(scope, unit)
            elif isinstance(point := unit[0], Branch):
                then, otherwise = ([point.arms[outcome]] for outcome in (True, False))
                self._cond(
                    scope, scope.variables[PREDICATE], then, otherwise, self._place_of(point)
                )
            else:
                assert isinstance(point, Segment)
                self._segment(scope, point)

    def _segment(self, scope: _Scope, segment: Segment) -> None:
        given = {
            value: scope.variables[variable]
            for variable, value in segment.examples.items()
            if variable in self._live[segment]
        }

        def look_up(value: Value) -> Any:
            return given.get(value, value)

        paths.rewrite(segment.nodes, look_up)
        scope.nodes += segment.nodes
        scope.variables |= paths.replaced(segment.assigns, look_up)
        scope.variables[NEXT], scope.pending = self.numbers[segment.next], [segment.next]

    def _cond(
        self, scope: _Scope, predicate: object, then: list[Any], otherwise: list[Any], place: Node
    ) -> None:
        arms = []
        for starts, others in ((then, otherwise), (otherwise, then)):
            variables = scope.variables | (
                {NEXT: self.numbers[starts[0]]} if len(starts) == 1 else {}
            )
            arms.append(
                _Scope(starts, self._owned(scope, starts, others), variables, scope.depth + 1)
            )
        taken = {point for arm in arms for unit in arm.units for point in unit}
        scope.units = [unit for unit in scope.units if unit[0] not in taken]
        shapes = [self._shapes(arm) for arm in arms]
        for arm in arms:
            self.fill(arm)
        scope.pending = list(dict.fromkeys(point for arm in arms for point in arm.pending))
        node = self._node("cond", targets.cond, place)
        made = paths.made_by(node for arm in arms for node in arm.nodes)
        outputs: dict[object, tuple[Value, list[Any]]] = {}
        for variable in self._needed(scope.pending):
            values = [self._result(arm, variable, len(scope.pending) > 1) for arm in arms]
            if _is_one_value(values, made):
                scope.variables[variable] = next(each for each in values if each is not None)
                continue
            key = tuple(each if type(each) is Value else repr(each) for each in values)
            if key not in outputs:
                outputs[key] = self._value(node, variable, scope.pending, values), values
            scope.variables[variable] = outputs[key][0]
        if len(scope.pending) == 1:
            scope.variables[NEXT] = self.numbers[scope.pending[0]]
        node.result = node.outputs = tuple(output for output, _ in outputs.values())
        node.regions = tuple(
            Region(arm.nodes, (), tuple(values[i] for _, values in outputs.values()), shapes[i])
            for i, arm in enumerate(arms)
        )
        if outputs or any(arm.nodes for arm in arms):
            scope.nodes.append(_closed(node, predicate))

    def _owned(self, scope: _Scope, starts: list[Point], others: list[Point]) -> list[_Unit]:
        """The units that the program can get to only through the arm that has these starts."""
        waiting = {point for unit in scope.units for point in unit}
        owned: list[_Unit] = []
        inside: set[Point] = set()
        for unit in scope.units:
            before = {p for point in unit for p in self._before[point] if p in waiting} - set(unit)
            is_start = not set(starts).isdisjoint(unit)
            is_reached = is_start or (bool(before) and scope.depth < _DEEPEST)
            is_first = unit is scope.units[0]  # only the edge back from a loop's end leads there
            if (
                is_reached
                and (before <= inside or (is_first and is_start))
                and set(others).isdisjoint(unit)
            ):
                owned.append(unit)
                inside.update(unit)
        return owned

    def _loop(self, scope: _Scope, unit: _Unit) -> None:
        heads, place = scope.pending, self._place_of(next(p for p in unit if isinstance(p, Branch)))
        exits = list(dict.fromkeys(p for point in unit for p in point.successors if p not in unit))
        assigned = {key for point in unit if isinstance(point, Segment) for key in point.assigns}
        # A plain `while` is left only at its test, which is then the loop's own predicate.
        is_plain = len(heads) == len(exits) == 1 and self._before[exits[0]] == heads
        starts = [point for point in heads[0].successors if point in unit] if is_plain else heads
        carried = [key for key in self._needed([*starts, *exits]) if key in assigned]
        carried += [NEXT] if len(heads) > 1 or len(exits) > 1 else []

        def goes_on(where: _Scope) -> object:
            if not is_plain:
                return self._is_next(where, heads, place)
            assert isinstance(heads[0], Branch)
            predicate = where.variables[PREDICATE]
            is_negated = heads[0].arms[False] in unit
            return (
                self._test(where, operator.not_, (predicate,), place) if is_negated else predicate
            )

        node = self._node("loop", targets.loop, place)
        initial = tuple(self._result(scope, variable, True) for variable in carried)
        predicate = goes_on(scope) if is_plain else True
        parameters = tuple(self._value(node, key, [*starts, *exits]) for key in carried)
        inside = [point for point in unit if not (is_plain and point in heads)]
        variables = scope.variables | dict(zip(carried, parameters))
        body = _Scope(starts, _units(inside, starts), variables, scope.depth + 1)
        shapes = self._shapes(body)
        self.fill(body)
        results = goes_on(body), *(self._result(body, variable, True) for variable in carried)
        node.result = node.outputs = tuple(
            self._value(node, key, [*exits, *starts]) for key in carried
        )
        node.regions = (Region(body.nodes, parameters, results, shapes),)
        scope.nodes.append(_closed(node, predicate, initial))
        scope.variables |= dict(zip(carried, node.outputs))
        scope.pending = exits
        if len(exits) == 1:
            scope.variables[NEXT] = self.numbers[exits[0]]

    # Values

    def _needed(self, points: list[Point]) -> list[Variable]:
        """The variables that any of these points reads, and which point it is if that is open."""
        found = [key for point in points for key in point.examples if key in self._live[point]]
        found += [key for point in points for key in self._live[point] - point.examples.keys()]
        return list(dict.fromkeys([*found, NEXT] if len(points) > 1 else found))

    def _result(self, scope: _Scope, variable: Variable, needs_next: bool) -> Any:
        is_live = any(variable in self._live[point] for point in scope.pending)
        return (
            scope.variables.get(variable) if is_live or (variable is NEXT and needs_next) else None
        )

    def _value(
        self, node: Node, variable: Variable, points: list[Point], sources: Any = ()
    ) -> Value:
        """A new value of the kind that these points find in the variable."""
        if variable is NEXT:
            return Value(node, sample=self.numbers[points[0]], varies=Varies.WITH_DATA)
        later = (point for point in paths.reachable(points) if variable in point.examples)
        example = next(later).examples[variable]
        tensors = leaves(sources, Value)
        is_fixed = all(not each.varies and each.shape == example.shape for each in tensors)
        varies = example.varies if example.is_tensor and is_fixed else Varies.WITH_DATA
        return replace(example, node=node, same=None, base=None, dims=(), varies=varies, label="")

    def _shapes(self, scope: _Scope) -> dict[Value, tuple[int, ...]]:
        examples = scope.pending[0].examples.items()
        pairs = [(scope.variables.get(variable), example) for variable, example in examples]
        return {v: e.shape for v, e in pairs if type(v) is Value and v.shape != e.shape}

    # Nodes

    def _place_of(self, point: Point) -> Node:
        """The call that gave the predicate of this branch, or else the first call after it."""
        if isinstance(point, Branch):
            return point.examples[PREDICATE].node
        segments = (each for each in paths.reachable([point]) if isinstance(each, Segment))
        return next((node for each in segments for node in each.nodes), Node("", "op"))

    def _node(self, kind: Any, target: object, place: Node) -> Node:
        name = f"{place.module}.{kind}" if place.module else kind
        return Node(name, kind, target, scope=place.scope, source=place.source, mode=self._mode)

    def _is_next(self, scope: _Scope, points: list[Point], place: Node) -> object:
        numbers = tuple(self.numbers[point] for point in points)
        if len(numbers) == 1:
            return self._test(scope, operator.eq, (scope.variables[NEXT], *numbers), place)
        return self._test(scope, operator.contains, (numbers, scope.variables[NEXT]), place)

    def _test(self, scope: _Scope, function: Any, args: tuple[object, ...], place: Node) -> object:
        if not leaves(args, Value):
            return function(*args)
        node = self._node("op", function, place)
        node.name, node.args = function.__name__.strip("_"), args
        node.result = Value(node, sample=True, varies=Varies.WITH_DATA)
        node.outputs = (node.result,)
        scope.nodes.append(node)
        return node.result


def _units(points: list[Point], heads: list[Point]) -> list[_Unit]:
    """The strongly connected components in order, without the edges that lead to `heads`."""
    inside = set(points) - set(heads)

    def follow(point: Point) -> list[Point]:
        return [each for each in point.successors if each in inside]

    later = {point: set(paths.reachable([point], follow)) for point in points}
    units: list[_Unit] = []
    placed: set[Point] = set()
    for point in sorted(points, key=lambda point: -len(later[point])):
        if point not in placed:
            units.append([p for p in points if p in later[point] and point in later[p]])
            placed.update(units[-1])
    return units


def _is_one_value(results: list[Any], made: set[Value]) -> bool:
    """Whether the arms agree on a value from before them, or on a number."""
    first, *rest = [each for each in results if each is not None]
    if type(first) is Value:
        return first not in made and all(each is first for each in rest)
    return all(type(each) is type(first) and repr(each) == repr(first) for each in rest)


def _closed(node: Node, *arguments: object) -> Node:
    """Says on the node what its regions use from outside, and what they do to it."""
    nodes = [inner for region in node.regions for inner in region.nodes]
    results = leaves([region.results for region in node.regions], Value)
    own = {
        *paths.made_by(nodes),
        *(value for region in node.regions for value in region.parameters),
    }
    used = dict.fromkeys([*paths.used_by(nodes), *results])
    captured = tuple(value for value in used if value not in own)
    written = {value.root for inner in all_nodes(nodes) for value in inner.writes}
    node.args = (*arguments, captured)
    node.writes = tuple(value for value in captured if value.root in written)
    if node.kind == "loop":
        pairs = zip(node.args[1], node.regions[0].parameters)
        node.writes += tuple(
            v for v, parameter in pairs if parameter in written and type(v) is Value
        )
    node.marks = frozenset(["random"] if any("random" in inner.marks for inner in nodes) else [])
    for region in node.regions:
        region.shapes = {
            value: shape for value, shape in region.shapes.items() if value in captured
        }
    return node
