"""What a call did beyond the ops that it ran, as far as its arguments and result show."""

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from graphtap.graph.ir import Mark, Node, Value
from graphtap.graph.trees import leaves
from graphtap.recorder import ops
from graphtap.recorder.recorder import Open, Recorder

# Any other object from an extension may hide a tensor.
_VISIBLE = (Tensor, dict, int, float, complex, str, type(None))


def marks_of(recorder: Recorder, opened: Open, target: object, result: object) -> set[Mark]:
    """It also notes in `opened` whether the call read data, and in the recorder that memory has
    escaped.
    """
    if opened.node.kind == "extension":
        return _of_extension(target, result)
    if opened.node.marks:  # it is sealed
        return set()
    marks = (
        _with_ops(recorder, opened, result)
        if opened.inner
        else _without_ops(recorder, opened, result)
    )
    if target in ops.ESCAPES:
        recorder.has_escaped = True
        marks.add("escape")
    return marks


def parts_of(result: object) -> list[object]:
    return (
        [part for item in result for part in parts_of(item)]
        if isinstance(result, (tuple, list))
        else [result]
    )


def _of_extension(target: object, result: object) -> set[Mark]:
    if ops.is_pure_script(target):
        return {"opaque", "random"}  # a branch that it did not take may draw
    is_constructor = getattr(target, "__name__", None) == "__init__"
    keeps = is_constructor or not all(isinstance(part, _VISIBLE) for part in parts_of(result))
    return {"opaque", "irreversible", "escape"} if keeps else {"opaque", "irreversible"}


def _without_ops(recorder: Recorder, opened: Open, result: object) -> set[Mark]:
    """It asks, or changes, something that ATen has no op for."""
    node = opened.node
    # A literal there is made with no op.
    if not opened.inputs and isinstance(result, Tensor) and result.is_meta:
        return {"opaque"}
    gives_nothing = (result is None and node.target is not getattr) or type(
        result
    ) is RemovableHandle
    if gives_nothing or node.name.endswith("_"):
        opened.reads_data = False
        # A flag belongs to the tensor object, and not to its memory.
        changed = node.args[0].first if node.name.startswith("requires_grad") else node.args[0].root
        is_outside = changed.node.target is None
        return {"opaque", "irreversible"} if is_outside else {"opaque"}
    tensors = leaves(result, Tensor)
    if tensors and all(map(recorder.tracker.entry, tensors)):
        return set()
    opened.reads_data = True
    return {"opaque"}


def _with_ops(recorder: Recorder, opened: Open, result: object) -> set[Mark]:
    copies = [op.outputs[0] for op in opened.inner if op.name == "_to_copy"]
    opened.reads_data = opened.reads_data or reads_through_pointer(
        recorder, opened, result, [*opened.inputs, *copies]
    )
    return {"opaque"} if opened.reads_data else set()


def reads_through_pointer(
    recorder: Recorder, opened: Open, result: object, suspects: list[Value]
) -> bool:
    """A tensor that no op used and that is not returned was read in that way, as the lengths of
    sequences are.
    """
    if len(opened.inner) == 1 and opened.inner[0].inputs == opened.inputs:
        return False
    used = {value.first for op in opened.inner for value in op.inputs}
    if opened.node.mode.autocast:
        used |= _weights_behind_cached_casts(opened.node, used)
    unused = [v for v in suspects if v.is_tensor and v.first not in used]
    if not unused or ops.reads_metadata_only(opened.node.name):
        return False
    returned = [
        entry.value for entry in map(recorder.tracker.entry, leaves(result, Tensor)) if entry
    ]
    return any(value not in returned for value in unused)


def _weights_behind_cached_casts(call: Node, used: set[Value]) -> set[Value]:
    earlier = {value.node for value in used} - {call}
    return {
        op.inputs[0].first
        for node in earlier
        for op in node.walk()
        if op.name == "_to_copy" and op.outputs[0] in used
    }
