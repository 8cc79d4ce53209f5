"""Scaled dot-product attention and its gradients, on kernels/attention.h."""

from __future__ import annotations

from typing import Any

import torch

from ..builder import Builder, lowering
from ..sizes import Shape, Size, hint, is_static
from ..values import Unsupported, View
from .matmul import require_floats
from .widening import has_matrix_unit, narrowed, widened
from .windows import fields

aten = torch.ops.aten

# With the heads inside the positions, joining them afterwards copies nothing.
HEADS_INSIDE = (0, 2, 1, 3)
MANY_QUERIES = 16


def _new(b: Builder, shape: Shape) -> View:
    return b.empty(shape, torch.float32, HEADS_INSIDE)


def _heads(**tensors: View | None) -> tuple[str, dict[str, Any]]:
    """Code for a gt::Heads for each, and its arguments. The tensor itself is the one named `<name>0`."""
    parts = [("{}", {}) if x is None else fields(name, (x, *x.strides)) for name, x in tensors.items()]
    return ", ".join(code for code, _ in parts), {name: x for _, named in parts for name, x in named.items()}


def _readable(b: Builder, mask: View) -> View:
    """The kernel reads a mask in vectors only if its queries or its keys are adjacent. Layers share the copy."""
    if mask.ndim < 2 or 1 in mask.shape[-2:] or not {0, 1}.isdisjoint(mask.strides[-2:]):
        return mask
    return b.dense(mask.distinct, (*range(mask.ndim - 2), mask.ndim - 1, mask.ndim - 2))


def _attention(
    b: Builder, q: View, k: View, v: View, mask: View | None, out: View, lse: View | None,
    dropout: Any, causal: Any, scale: Any,
) -> tuple[str, dict[str, Any]]:  # fmt: skip
    """Code for a gt::Attention, and its arguments."""
    require_floats(q, k, v, mask)
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    if scale is None and is_static(size):
        scale = hint(size) ** -0.5
    if dropout != 0 or not isinstance(causal, bool) or not isinstance(scale, int | float) or scale <= 0:
        raise Unsupported
    if [hint(n) for n in k.shape] != [hint(n) for n in v.shape] or hint(k.shape[0]) != hint(batch):
        raise Unsupported
    mask = mask and _readable(b, mask).expand((batch, heads, queries, keys))
    tensors, arguments = _heads(q=q, k=k, v=v, mask=mask, out=out, lse=lse)
    sizes, more = fields("size", (batch, heads, kv_heads, queries, keys, size))
    code = f"{{{tensors}, {sizes[1:-1]}, float($scale), {str(causal).lower()}}}"
    return code, arguments | more | {"scale": float(scale)}


def _statement(call: str) -> str:
    """Which results a NaN or an infinity reaches depends on how ATen cuts its blocks, so such a call is left to it."""
    return f"bad = !{call};"


def _work(q: View, k: View) -> Size:
    batch, heads, queries, size = q.shape
    return 4 * batch * heads * (queries + 16) * (k.shape[2] + 16) * size


@lowering(aten._scaled_dot_product_flash_attention_for_cpu.default)
def attention(
    b: Builder, q: View, k: View, v: View, dropout_p: float = 0.0, is_causal: bool = False, *,
    attn_mask: View | None = None, scale: float | None = None,
) -> list[View | None]:  # fmt: skip
    # A copy of the keys and values costs more than a few queries' use of them, unless there are few of those too.
    if not has_matrix_unit() and hint(q.shape[2]) >= min(hint(k.shape[2]), MANY_QUERIES):
        q, k, v, attn_mask = (*widened(b, q, k, v), *widened(b, attn_mask))
    require_floats(q)
    out, lse = _new(b, q.shape), _new(b, (*q.shape[:3], 1)) if b.uses(1) else None
    code, arguments = _attention(b, q, k, v, attn_mask, out, lse, dropout_p, is_causal, scale)
    outputs = ("out0", "lse0") if lse else ("out0",)
    b.library(
        "attention.h", _statement(f"gt::attend({code}, thread, threads)"), can_fail=True,
        work=_work(q, k), flops=4 * q.numel * k.shape[2], outputs=outputs, **arguments,
    )  # fmt: skip
    return [narrowed(b, out, b.meta(0).dtype), lse and lse.squeeze(3)]


@lowering(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(
    b: Builder, gradient: View, q: View, k: View, v: View, out: View, lse: View, dropout_p: float, is_causal: bool, *,
    attn_mask: View | None = None, scale: float | None = None,
) -> list[View]:  # fmt: skip
    require_floats(gradient, out, lse)
    code, arguments = _attention(b, q, k, v, attn_mask, out, lse.unsqueeze(3), dropout_p, is_causal, scale)
    results = {"dq": _new(b, q.shape), "dk": _new(b, k.shape), "dv": _new(b, v.shape)}
    gradients, more = _heads(dout=gradient, **results)
    b.library(
        "attention.h", _statement(f"gt::attend_backward({code}, {{{gradients}}}, thread, threads)"),
        work=2 * _work(q, k), flops=10 * q.numel * k.shape[2], outputs=[f"{name}0" for name in results],
        can_fail=True, **arguments, **more,
    )  # fmt: skip
    return list(results.values())
