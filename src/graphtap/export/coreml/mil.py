"""Runs a saved Core ML program where Apple's runtime is not to be had.

It checks the conversion and the file, not Apple's kernels. Most ops are computed by coremltools'
own constant folding. The table has those that it cannot fold, written from the MIL reference.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import Builder, Function, types
from torch import Tensor

from graphtap.export.format import NotRunnableError


class State:
    """Like the one that coremltools gives on macOS."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self._arrays = {name: np.zeros(shape, np.float16) for name, shape in shapes.items()}

    def read_state(self, name: str) -> Any:
        return self._arrays[name].astype(np.float32)

    def write_state(self, name: str, value: Any) -> None:
        self._arrays[name][...] = value


class Program:
    def __init__(self, model: Any) -> None:
        spec = model.get_spec()
        self._function = load(spec, spec.specificationVersion, model.weights_dir).functions["main"]
        self._shapes = {
            slot.name: _ranges(slot.type.multiArrayType) for slot in spec.description.input
        }

    def make_state(self) -> State:
        slots = self._function.inputs.items()
        return State({name: var.shape for name, var in slots if name not in self._shapes})

    def predict(self, inputs: dict[str, Any], state: State | None = None) -> dict[str, object]:
        for name, ranges in self._shapes.items():  # as Apple's runtime does
            shape = np.shape(inputs[name])
            if len(shape) != len(ranges) or not all(
                size in sizes for size, sizes in zip(shape, ranges)
            ):
                raise ValueError(
                    f"the model does not take an array of shape {list(shape)} for {name}"
                )
        env = {
            var: _typed(inputs[name], var) if name in self._shapes else state
            for name, var in self._function.inputs.items()
        }
        results = self._run(self._function, env)
        return {var.name: result for var, result in zip(self._function.outputs, results)}

    def _run(self, block: Any, env: dict[Any, Any]) -> list[Any]:
        for op in block.operations:
            if op.op_type == "const":
                env[op.outputs[0]] = op.outputs[0].val
                continue
            results = self._results_of(op, env)
            env.update(
                {var: _typed(result, var) for var, result in zip(op.outputs, results, strict=True)}
            )
        return [env[var] for var in block.outputs]

    def _results_of(self, op: Any, env: dict[Any, Any]) -> list[Any]:
        if op.op_type == "read_state":
            return [env[op.input].read_state(op.input.name)]
        if op.op_type == "coreml_update_state":
            env[op.state].write_state(op.state.name, env[op.value])
            return [env[op.value]]
        if op.op_type == "cond":
            return self._run(op.blocks[0 if env[op.pred] else 1], env)
        if op.op_type == "while_loop":
            (test, body), carried = op.blocks, [env[var] for var in op.loop_vars]
            while self._run(test, env | dict(zip(test.inputs, carried)))[0]:
                carried = self._run(body, env | dict(zip(body.inputs, carried)))
            return carried
        given = {name: var for name, var in op.inputs.items() if var is not None}
        operands = {
            k: [env[v] for v in var] if isinstance(var, (tuple, list)) else env[var]
            for k, var in given.items()
        }
        return _compute(op.op_type, operands, self._function.opset_version)


def _ranges(array: Any) -> list[range]:
    """The sizes that each dimension of an input may have."""
    bounds = [(each.lowerBound, each.upperBound) for each in array.shapeRange.sizeRanges]
    return [
        range(least, greatest + 1) for least, greatest in bounds or zip(array.shape, array.shape)
    ]


def _typed(array: Any, var: Any) -> Any:
    return np.asarray(array).astype(types.nptype_from_builtin(var.dtype), copy=False)


def _compute(kind: str, operands: dict[str, Any], opset: object) -> list[Any]:
    if kind in _OPS:
        return [
            _OPS[kind](**{name: _as_torch(name, operand) for name, operand in operands.items()})
        ]
    scalars = {
        name: bool(x) if getattr(x, "dtype", None) == np.bool_ and not x.ndim else x
        for name, x in operands.items()
    }
    with Function({}, opset_version=opset):
        results = getattr(Builder, kind)(
            **{k: x[()] if isinstance(x, np.ndarray) else x for k, x in scalars.items()}
        )
    folded = [
        result.val for result in (results if isinstance(results, (tuple, list)) else [results])
    ]
    if any(result is None for result in folded):
        raise NotRunnableError(f"its {kind} op can be run only on macOS")
    return folded


_TENSORS = frozenset(
    (
        "x y a b cond weight bias mean variance gamma beta data indices updates update ref_tensor"
    ).split()
)


def _as_torch(name: str, operand: object) -> Any:
    array = np.asarray(operand)
    if name not in _TENSORS:
        return array.tolist()
    is_plain = (
        array.flags.writeable and array.flags.c_contiguous and min(array.strides, default=0) >= 0
    )
    tensor = torch.from_numpy(array if is_plain else array.copy())
    return (
        tensor.float()
        if tensor.is_floating_point()
        else tensor
        if tensor.dtype is torch.bool
        else tensor.long()
    )


def _padding(
    x: Tensor, spans: list[int], strides: list[int], pad_type: str, pad: list[int] | None
) -> list[int]:
    """As F.pad takes it."""
    pairs = (
        list(zip(pad[::2], pad[1::2])) if pad and pad_type == "custom" else [(0, 0)] * len(spans)
    )
    if pad_type.startswith("same"):
        totals = [
            max((math.ceil(n / s) - 1) * s + span - n, 0)
            for n, s, span in zip(x.shape[2:], strides, spans)
        ]
        pairs = [
            (t - t // 2, t // 2) if pad_type == "same_lower" else (t // 2, t - t // 2)
            for t in totals
        ]
    return [side for pair in reversed(pairs) for side in pair]


def _conv(
    x: Tensor, weight: Tensor, strides: Any, pad_type: str, dilations: Any, groups: int, **rest: Any
) -> Tensor:
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(weight.shape[2:], dilations)]
    x = F.pad(x, _padding(x, spans, strides, pad_type, rest.get("pad")))
    return torch.convolution(
        x, weight, rest.get("bias"), strides, [0], dilations, False, [0], groups
    )


def _conv_transpose(
    x: Tensor, weight: Tensor, strides: Any, pad_type: str, dilations: Sequence[int], **rest: Any
) -> Tensor:
    if pad_type.startswith("same"):
        raise NotRunnableError("its conv_transpose op can be run only on macOS")
    whole = torch.convolution(
        x, weight, rest.get("bias"), strides, [0], dilations, True, [0], rest["groups"]
    )
    return F.pad(
        whole, [-side for side in _padding(x, strides, strides, pad_type, rest.get("pad"))]
    )


def _pool(kind: str) -> Callable[..., Tensor]:
    def pool(
        x: Tensor, kernel_sizes: Any, strides: Any, pad_type: str, ceil_mode: bool, **rest: Any
    ) -> Any:
        sides = _padding(x, kernel_sizes, strides, pad_type, rest.get("pad"))
        run = getattr(F, f"{kind}_pool{len(kernel_sizes)}d")
        options = (
            {} if kind == "max" else {"count_include_pad": not rest["exclude_padding_from_average"]}
        )
        if sides[::2] == sides[1::2]:
            return run(x, kernel_sizes, strides, sides[::2][::-1], ceil_mode=ceil_mode, **options)
        result = run(
            F.pad(x, sides, value=-math.inf if kind == "max" else 0),
            kernel_sizes,
            strides,
            ceil_mode=ceil_mode,
        )
        if options.get("count_include_pad", True):
            return result
        return result / run(
            F.pad(torch.ones_like(x), sides), kernel_sizes, strides, ceil_mode=ceil_mode
        )

    return pool


def _scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, mode: str, **_: object) -> Tensor:
    if mode not in ("update", "add"):
        raise NotRunnableError(f"its scatter with mode {mode} can be run only on macOS")
    return data.index_put(indices.unbind(-1), updates, accumulate=mode == "add")


def _scatter(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int, mode: str, **_: object
) -> Tensor:
    moved = updates.flatten(axis % data.dim(), axis % data.dim() + indices.dim() - 1).movedim(
        axis, 0
    )
    return _scatter_nd(data.movedim(axis, 0), indices.reshape(-1, 1), moved, mode).movedim(0, axis)


def _scatter_along_axis(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int, mode: str, **_: object
) -> Tensor:
    if mode == "update":
        return data.scatter(axis, indices, updates)
    return data.scatter_reduce(
        axis, indices, updates, {"add": "sum", "mul": "prod"}.get(mode, f"a{mode}")
    )


def _slices(begin: Any, end: Any, stride: Any = None, **masks: Any) -> tuple[Any, ...]:
    opens, closes, squeezes = (
        masks.get(f"{name}_mask") or [False] * len(begin) for name in ("begin", "end", "squeeze")
    )
    return tuple(
        (0 if is_open else start)
        if squeeze
        else slice(None if is_open else start, None if is_closed else stop, step)
        for start, stop, step, is_open, is_closed, squeeze in zip(
            begin, end, stride or [1] * len(begin), opens, closes, squeezes
        )
    )


def _slice_update(x: Tensor, update: Tensor, **where: object) -> Any:
    result = x.numpy().copy()
    result[_slices(**where)] = update.numpy()
    return result


def _upsample(mode: str) -> Callable[..., Tensor]:
    def upsample(
        x: Tensor, scale_factor_height: float, scale_factor_width: float, **rest: Any
    ) -> Any:
        size = [int(x.shape[-2] * scale_factor_height), int(x.shape[-1] * scale_factor_width)]
        return F.interpolate(x, size, mode=mode, align_corners=rest.get("align_corners"))

    return upsample


def _reduction(function: Callable[..., object]) -> Callable[..., Any]:
    return lambda x, keep_dims, axes=None: function(
        x.numpy(), axis=axes and tuple(axes), keepdims=keep_dims
    )


_OPS: dict[str, Callable[..., object]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": _pool("max"),
    "avg_pool": _pool("avg"),
    "scatter": _scatter,
    "scatter_nd": _scatter_nd,
    "scatter_along_axis": _scatter_along_axis,
    "slice_update": _slice_update,
    "slice_by_index": lambda x, **where: x.numpy()[_slices(**where)],
    "upsample_nearest_neighbor": _upsample("nearest"),
    "upsample_bilinear": _upsample("bilinear"),
    **{
        f"reduce_{name}": _reduction(getattr(np, name))
        for name in ("mean", "sum", "max", "min", "prod")
    },
    "batch_norm": lambda x, mean, variance, epsilon, gamma=None, beta=None: F.batch_norm(
        x, mean, variance, gamma, beta, eps=epsilon
    ),
    "instance_norm": lambda x, epsilon, gamma=None, beta=None: F.instance_norm(
        x, weight=gamma, bias=beta, eps=epsilon
    ),
    "linear": lambda x, weight, bias=None: F.linear(x, weight, bias),
    "silu": lambda x: F.silu(x),
    "gelu": lambda x, mode: F.gelu(
        x, approximate={"EXACT": "none", "TANH_APPROXIMATION": "tanh"}[mode]
    ),
    "softmax": lambda x, axis: x.softmax(axis),
    "relu6": lambda x: x.clamp(0, 6),
    "squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes),
    "identity": lambda x: x,
    "reshape": lambda x, shape: x.reshape(
        [size or x.shape[dim - len(shape)] for dim, size in enumerate(shape)]
    ),
    "select": lambda cond, a, b: torch.where(cond, a, b),
    "shape": lambda x: x.shape,
    "fill": lambda shape, value: np.full(shape, value),
    "fill_like": lambda ref_tensor, value: np.full(np.shape(ref_tensor), value),
    "range_1d": lambda start, end, step: np.arange(start, end, step),
    "tile": lambda x, reps: x.repeat(reps),
    "non_zero": lambda x: x.nonzero(),
    "gather_nd": lambda x, indices, **_: x[indices.unbind(-1)],
    "depth_to_space": lambda x, block_size: F.pixel_shuffle(
        x.unflatten(1, (block_size**2, -1)).transpose(1, 2).flatten(1, 2), block_size
    ),
    "pixel_shuffle": lambda x, upscale_factor: F.pixel_shuffle(x, upscale_factor),
    "pixel_unshuffle": lambda x, downscale_factor: F.pixel_unshuffle(x, downscale_factor),
    "crop": lambda x, crop_height, crop_width: F.pad(
        x, [-side for side in (*crop_width, *crop_height)]
    ),
    "one_hot": lambda indices, one_hot_vector_size, axis, on_value, off_value: torch.where(
        F.one_hot(indices, one_hot_vector_size).movedim(-1, axis) == 1, on_value, off_value
    ),
    "random_normal": lambda shape, mean, stddev, seed: torch.randn(shape) * stddev + mean,
    "random_uniform": lambda shape, low, high, seed: torch.rand(shape) * (high - low) + low,
    "random_bernoulli": lambda shape, prob, seed: torch.rand(shape) < prob,
}
