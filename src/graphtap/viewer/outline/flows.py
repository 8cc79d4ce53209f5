"""Which uses of a value deserve an edge, and which are better told as reads and writes of state."""

import re
from collections import defaultdict

from graphtap.analysis import costs
from graphtap.graph import Graph, Node, Scope, Value, outward
from graphtap.viewer.outline.headlines import class_of, line_of
from graphtap.viewer.outline.items import READS, WRITES, Flow, State

_ATTRIBUTE = re.compile(r"\s*self\.(\w+)\s*=\s*")


class Flows:
    def __init__(self, graph: Graph) -> None:
        self.needs: dict[Node, dict[Flow, None]] = {}
        self.last_use: dict[Flow, int] = {}
        self.states: dict[Node, dict[State, int]] = defaultdict(dict)
        self._graph = graph
        self._named: dict[str, State] = {}
        self._attributes: dict[Value, str] = {}
        self._is_local: set[Value] = set()
        # In a recorded block, the tensors from outside are the nearest thing to inputs.
        self._is_block = not graph.inputs
        self._held: dict[Value, State] = {}
        self._find_held_state()
        phase = "forward"
        for position, node in enumerate(graph.nodes):
            if node.target is not None or node.kind == "output":
                self.needs[node] = self._needs(node, is_seed=node.phase != phase)
                self.last_use.update(dict.fromkeys(self.needs[node], position))
                self._note_writes(node)
                phase = node.phase

    def is_drawn(self, value: Value) -> bool:
        if value.first.node.kind == "constant":
            return self._is_block and value.first.node.phase == "forward"
        return not costs.is_held(value)

    def _needs(self, node: Node, is_seed: bool) -> dict[Flow, None]:
        writers = [writer for writer in node.after if any(map(self._is_plain, writer.writes))]
        stale = {value for writer in writers for value in writer.writes}
        flows: list[Flow] = [
            self._origin(value, node)
            for value in node.inputs
            if not self._reads_state(node, value) and value not in stale and self.is_drawn(value)
        ]
        flows += writers
        # What forward saved is reached by the link to the forward op.
        if node.phase == "backward" and not is_seed:
            flows = [
                flow
                for flow in flows
                if (flow.node if isinstance(flow, Value) else flow).phase == "backward"
            ]
        return dict.fromkeys(flows)

    def _origin(self, value: Value, reader: Node) -> Value:
        """`x.float()` may hand back `x` itself.

        A residual connection does not pass through the norm that did so.
        """
        while value.same and not value.node.writes and value.node.scope:
            if value.node.scope in outward(reader.scope):
                self._is_local.add(value)
                break
            given = next((v for v in value.node.inputs if v.first is value.same), None)
            if given is None or value not in self._is_local:
                break
            value = given
        return value

    def _is_plain(self, value: Value) -> bool:
        return self.is_drawn(value) and self._held_state(value) is None

    def _reads_state(self, node: Node, value: Value) -> bool:
        first = value.first
        if state := self._held_state(first):
            # Every layer reads those.
            if node.phase != "backward" and not costs.is_weight(self._graph, first):
                self._touch(node, state, READS)
            return True
        if first not in self._attributes or node.phase != "forward" or node.kind == "output":
            return False
        if outermost_module(node.scope) is outermost_module(first.node.scope):
            return False
        attribute = self._attributes[first]
        state = self._state(
            _owner(first.node.scope), (first.node.module, attribute), first, attribute
        )
        self._touch(first.node, state, WRITES)
        is_renewed = node.writes or node.source == first.node.source
        self._touch(node, state, READS | WRITES * bool(is_renewed))
        return True

    def _note_writes(self, node: Node) -> None:
        for value in (*node.writes, *(node.outputs if node.phase == "optimizer" else ())):
            if state := self._held_state(value):
                self._touch(node, state, WRITES)
        if node.phase == "forward" and node.source and node.source.span and len(node.outputs) == 1:
            stored = _ATTRIBUTE.match(line_of(node.source))
            if stored and stored.end() == node.source.span[1] and outermost_module(node.scope):
                self._attributes[node.outputs[0]] = stored[1]

    def _held_state(self, value: Value) -> State | None:
        return self._held.get(value.first)

    def _find_held_state(self) -> None:
        """What modules and optimizers hold and the program changes, whenever it was made."""
        writers: dict[Value, set[Scope | None]] = defaultdict(set)
        for node in self._graph.nodes:
            for value in node.writes:
                writers[value.first].add(outermost_module(node.scope))
            for value in node.outputs if node.phase == "optimizer" else ():
                first = value.first
                if (
                    value.label
                    and first.node.phase == "optimizer"
                    and not value.label.endswith(".grad")
                ):
                    self._held[first] = self._state(
                        "optimizer state", first, first, value.label.rpartition(".")[2]
                    )
        for first, calls in writers.items():
            if costs.is_weight(self._graph, first):
                self._held[first] = self._state("parameters", first, first)
            elif costs.is_held(first):
                name = "optimizer state" if first.node.phase == "optimizer" else "buffers"
                self._held[first] = self._state(
                    name, first, first, re.sub(r".*\.|_\d+$", "", first.node.name)
                )
            elif len(calls - {None}) > 1 and outermost_module(first.node.scope) is None:
                # A constructor made it.
                self._held[first] = self._state("buffers", first, first)

    def _state(self, name: str, member: object, value: Value, field: str = "") -> State:
        state = self._named.get(name) or self._named.setdefault(name, State(name))
        state.members[member] = value
        if field:
            state.fields[field] = None
        return state

    def _touch(self, node: Node, state: State, access: int) -> None:
        self.states[node][state] = self.states[node].get(state, 0) | access


def outermost_module(scope: Scope | None) -> Scope | None:
    modules = [each for each in outward(scope) if each.kind == "module"]
    return modules[-1] if modules else None


def _owner(scope: Scope | None) -> str:
    """The class whose method a module called to get here, or the module's own."""
    classes = []
    while scope and scope.kind == "function":
        classes.append(class_of(scope))
        scope = scope.parent
    module = scope.type if scope else ""
    return next(
        (name for name in reversed(classes) if name not in ("", module)), f"{module} state".lstrip()
    )
