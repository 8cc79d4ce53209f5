"""The native backend under Dynamo: `torch.compile(model, backend="graphtap")`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch.fx

from graphtap.backends.native import compile_graph


def backend(
    module: torch.fx.GraphModule, example_inputs: Sequence[object]
) -> Callable[..., object]:
    from torch._dynamo.backends.common import aot_autograd

    compiler = aot_autograd(
        fw_compiler=_compile, bw_compiler=_compile, keep_inference_input_mutations=True
    )
    compiled: Callable[..., object] = compiler(module, example_inputs)
    return compiled


def _compile(
    module: torch.fx.GraphModule, example_inputs: Sequence[object]
) -> Callable[..., object]:
    # Nothing guards a backward graph's inputs, which a hook on saved tensors may have laid out
    # anew.
    plan = compile_graph(module, example_inputs, check_inputs=True)

    def run(inputs: list[object]) -> object:
        taken = tuple(inputs)
        inputs.clear()
        return plan(*taken)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
