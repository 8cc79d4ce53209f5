"""Makes a kernel, with its arguments, of a loop, a library call or a chain."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from string import Template

from graphtap.backends.cpu import render
from graphtap.backends.cpu.library import LIBRARY
from graphtap.backends.cpu.schedule import Signature
from graphtap.backends.cpu.scheduler import schedule_epilogue, schedule_loop
from graphtap.compiler.ir.operations import Argument, Chain, LibraryCall, Loop
from graphtap.compiler.ir.sizes import Size
from graphtap.compiler.ir.values import Buffer, View
from graphtap.compiler.target import KernelSource, Launch


def launch(
    name: str,
    signature: Signature,
    lines: Iterable[str],
    *,
    headers: Iterable[str],
    work: Size,
    flops: Size = 0,
) -> Launch:
    source = KernelSource(render.function_body(signature, lines), tuple(headers))
    arguments = [parameter.value for parameter in signature.parameters]
    return Launch(name, source, arguments, signature.writes, work, flops)


def of_loop(loop: Loop, stored: Collection[Buffer]) -> Launch:
    signature = Signature()
    schedule = schedule_loop(loop, stored, signature)
    name = "reduction" if any(loop.reduced) else "pointwise"
    return launch(name, signature, render.loop(schedule), headers=["loops.h"], work=schedule.work)


def of_library_call(call: LibraryCall, stored: Collection[Buffer]) -> Launch:
    signature, kernel = Signature(), LIBRARY[call.op]
    is_unread = kernel.buffers_result and call.result and call.result.buffer not in stored
    absent = [call.result.buffer] if call.result and is_unread else []
    code, work = _instantiate(kernel.code, call, signature, stored, absent)
    headers = ["loops.h", kernel.header]
    return launch(call.label, signature, [code], headers=headers, work=work, flops=call.flops)


def of_chain(chain: Chain, stored: Collection[Buffer]) -> Launch:
    signature, lines = Signature(), ["gt::in_bands({"]
    between = [call.stencil.image.buffer for call in chain.calls[1:] if call.stencil]
    total_work: Size = 0
    for call in chain.calls:
        template = LIBRARY[call.op].in_chain
        assert template
        code, work = _instantiate(template, call, signature, stored, absent=between)
        lines.append(f"{code},")
        total_work += work
    lines.append("}, thread, threads);")
    headers = [
        "loops.h",
        "bands.h",
        *dict.fromkeys(LIBRARY[call.op].header for call in chain.calls),
    ]
    flops = sum(call.flops for call in chain.calls)
    return launch("chain", signature, lines, headers=headers, work=total_work, flops=flops)


def _instantiate(
    template: str,
    call: LibraryCall,
    signature: Signature,
    stored: Collection[Buffer],
    absent: Collection[Buffer] = (),
) -> tuple[str, Size]:
    """The call's code, and its work with its epilogue's. `absent` buffers never reach memory."""
    epilogue = schedule_epilogue(call.epilogue, stored, signature) if call.epilogue else None

    def spelled(value: Argument | None, role: Hashable, written: bool) -> str:
        if value is None:
            return "nullptr"
        if not isinstance(value, View):
            return render.name(signature.number(value, role))
        if epilogue and call.result and value.buffer is call.result.buffer:
            # The kernel stores the epilogue's results in place of its own.
            offset = value.offset + epilogue.destination.offset - call.result.offset
            value = View(epilogue.destination.buffer, value.shape, value.strides, offset)
        if value.buffer in absent:
            return "nullptr"
        return render.name(signature.pointer(value, written=written, role=role))

    names = {name: render.boolean(value) for name, value in call.attributes.items()}
    names["epilogue"] = render.epilogue(epilogue)
    for name, argument in call.arguments.items():
        written = name in call.outputs
        if isinstance(argument, tuple):
            fields = [spelled(x, (call, name, n), written) for n, x in enumerate(argument)]
            names[name] = "{" + ", ".join(fields) + "}"
        else:
            names[name] = spelled(argument, (call, name), written)
    return Template(template).substitute(
        names
    ), call.work + epilogue.work if epilogue else call.work
