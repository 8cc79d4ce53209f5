"""Teaches coremltools the ops that it lacks.

They are arithmetic on sizes, outputs, users' lowerings and custom layers.
"""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

from coremltools.converters.mil import Builder
from coremltools.converters.mil.frontend.torch.torch_op_registry import _TORCH_OPS_REGISTRY
from coremltools.converters.mil.mil import Operation, types
from coremltools.converters.mil.mil.input_type import InputSpec, TensorInputType
from coremltools.converters.mil.mil.ops.defs._op_reqs import register_op
from coremltools.converters.mil.mil.ops.defs._utils import promote_input_dtypes

from graphtap.export import naming, standins
from graphtap.export.interface import identifiers
from graphtap.graph.signatures import full_name, short_name

_LAYERS = itertools.count()
_SIMPLE: dict[str, object] = {
    "sym_float": lambda x: _real(x),
    "sym_int": lambda x: Builder.cast(x=x, dtype="int32"),
    "trunc": lambda x: Builder.cast(x=x, dtype="int32"),
    "_sym_sqrt": lambda x: Builder.sqrt(x=_real(x)),
    "sym_max": lambda x, y: Builder.maximum(**_alike(x, y)),
    "sym_min": lambda x, y: Builder.minimum(**_alike(x, y)),
    "ifloordiv": lambda x, y: Builder.floor_div(**_alike(x, y)),
    "graphtap::floor_div": lambda x, y: Builder.floor_div(**_alike(x, y)),
    "graphtap::mod": lambda x, y: Builder.mod(**_alike(x, y)),
    "graphtap::select": lambda cond, a, b: Builder.select(
        cond=cond, **dict(zip("ab", _alike(a, b).values()))
    ),
    "truediv": lambda x, y: Builder.real_div(x=_real(x), y=_real(y)),
    "mod": lambda x, y: _modulo(**_alike(x, y)),
}


def register() -> None:
    translations: dict[str, object] = {
        name: partial(_simple, make) for name, make in _SIMPLE.items()
    }
    translations |= {
        "graphtap::output": _output,
        "graphtap::stand_in": _stand_in,
        "graphtap::scatter": _scatter,
    }
    for name, translate in translations.items():
        if _TORCH_OPS_REGISTRY.get_func(name) is None:
            _TORCH_OPS_REGISTRY.set_func_by_name(translate, name)


def _real(number: object) -> object:
    return Builder.cast(x=number, dtype="fp32")


def _alike(*operands: object) -> dict[str, object]:
    return dict(zip("xy", promote_input_dtypes(list(operands))))


def _modulo(x: object, y: object) -> object:
    """With the sign of the divisor."""
    return Builder.sub(x=x, y=Builder.mul(x=Builder.floor_div(x=x, y=y), y=y))


def _simple(make: Any, context: Any, node: Any) -> None:
    operands = [
        context[operand] if isinstance(operand, str) else operand for operand in node.inputs
    ]
    context.add(make(*operands), node.name)


def _scatter(context: Any, node: Any) -> None:
    x, axis, indices, updates, mode = node.inputs
    mode = context[mode].val if mode in context else mode
    operands = {"data": context[x], "indices": context[indices], "updates": context[updates]}
    context.add(Builder.scatter_along_axis(**operands, axis=axis, mode=mode), node.name)


def _output(context: Any, node: Any) -> None:
    context.add(Builder.identity(x=context[node.inputs[0]], name=node.name))


def _stand_in(context: Any, node: Any) -> None:
    stand_in, tensors = (
        standins.numbered(node.inputs[1]),
        [context[name] for name in node.inputs[0]],
    )
    lowering = stand_in.lowering
    results = (
        lowering(**stand_in.arguments_with(tensors))
        if callable(lowering)
        else _layer(stand_in, tensors)
    )
    context.add(list(results) if isinstance(results, (tuple, list)) else [results], node.name)


def _layer(stand_in: standins.StandIn, tensors: list[Any]) -> object:
    """A custom layer is named after the Function's class.

    Its inputs are the Function's tensors, and its parameters are the scalars.
    """
    node, domains = (
        stand_in.node,
        {bool: types.bool, int: types.int32, float: types.fp32, str: types.str},
    )
    scalars = naming.scalars(stand_in.arguments)
    scalars = {
        name: scalar if type(scalar) in domains else str(list(scalar))
        for name, scalar in scalars.items()
    }
    inputs = dict(zip(identifiers([f"input{i}" for i in range(len(tensors))], scalars), tensors))
    specs = {name: TensorInputType(type_domain=tensor.dtype) for name, tensor in inputs.items()}
    specs |= {
        name: TensorInputType(const=True, type_domain=domains[type(scalar)])
        for name, scalar in scalars.items()
    }
    results = tuple(
        types.tensor(
            types.fp32 if value.dtype and value.dtype.is_floating_point else types.int32, shape
        )
        for value, shape in zip(node.outputs, stand_in.shapes(tensors))
    )
    bindings = {"class_name": short_name(node.target), "description": full_name(node.target)}
    members = {
        "input_spec": InputSpec(**specs),
        "bindings": bindings | {"input_order": list(inputs), "parameters": list(scalars)},
        "type_inference": lambda self: results,
    }
    register_op(is_custom_op=True)(
        type(name := f"graphtap_layer{next(_LAYERS)}", (Operation,), members)
    )
    return getattr(Builder, name)(**inputs, **scalars)
