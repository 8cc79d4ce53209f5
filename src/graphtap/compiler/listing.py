"""Prints a plan.

Objects are inputs (`in0`), constants (`c0`) and temporaries (`t0`). Words that a call computes are
`w1`, `w2` and so on. Statics and fixed words are shown by value.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from graphtap.compiler import plan as p

_PREFIXES = {p.Table.INPUT: "in", p.Table.CONSTANT: "c", p.Table.TEMPORARY: "t"}
_ARITHMETIC = ("add", "mul", "div", "max", "arena")  # from words to a word
_READS = ("pointer", "mutable_pointer", "int", "float", "size", "stride")  # an object to a word


def listing(plan: p.Plan) -> str:
    printer = _Printer(plan)
    sections = {
        "kernels": [f"{key}: {', '.join(source.headers)}" for key, source in plan.kernels.items()],
        "blobs": [f"blob{n}: {blob.dtype}{list(blob.shape)}" for n, blob in enumerate(plan.blobs)],
        "constants": list(_constants(plan.constants)),
        "instructions": [printer.instruction(instruction) for instruction in plan.instructions],
    }
    lines = [f"plan({', '.join(f'in{n}' for n in range(plan.inputs))}) on {plan.device}"]
    for title, rows in sections.items():
        if rows:
            lines += [f"{title}:", *(f"  {row}" for row in rows)]
    return "\n".join(lines)


def _constants(constants: p.Constants) -> Iterable[str]:
    kept = {index: f"c{n}" for n, index in enumerate(constants.results)}
    for index, definition in enumerate(constants.definitions):
        name = f"{kept[index]} = %{index}" if index in kept else f"%{index}"
        yield f"{name} = {_definition(definition)}"


def _definition(definition: p.Definition) -> str:
    if isinstance(definition, p.FrozenInput):
        return f"in{definition.position}"
    if isinstance(definition, p.LaidOut):
        return f"{_static(definition.source)} as {_static(definition.layout)}"
    kwargs = (
        definition.kwargs | {"out": definition.layout} if definition.layout else definition.kwargs
    )
    keywords = {name: _static(value) for name, value in kwargs.items()}
    return _call(_static(definition.function), map(_static, definition.args), keywords)


def _call(function: str, args: Iterable[str], kwargs: Mapping[str, str] | None = None) -> str:
    keywords = [f"{name}={value}" for name, value in (kwargs or {}).items()]
    return f"{function}({', '.join([*args, *keywords])})"


def _static(static: object) -> str:
    match static:
        case p.OpName(namespace, name, overload):
            return f"{namespace}.{name}.{overload}"
        case p.FunctionName(module, path):
            return f"{module}.{path}"
        case p.Builtin():
            return static.value
        case p.Partial(function, args):
            return _call("partial", map(_static, (function, *args)))
        case p.Blob(index):
            return f"blob{index}"
        case p.LiveObject(value):
            return f"<live {type(value).__name__}>"
        case p.TensorLayout(dtype, shape, strides):
            return f"{dtype}{list(shape)} with strides {list(strides)}"
        case p.ViewOfDefined(index, shape, strides, offset):
            return f"%{index}.as_strided({list(shape)}, {list(strides)}, {offset})"
        case p.Defined(index):
            return f"%{index}"
        case list() | tuple():
            return f"[{', '.join(map(_static, static))}]"
    return repr(static)


class _Printer:
    def __init__(self, plan: p.Plan) -> None:
        self._plan = plan
        self._computed = {x.operands[0] for x in plan.instructions if x.op in _ARITHMETIC + _READS}

    def instruction(self, instruction: p.Instruction) -> str:
        op, operands, label = instruction
        text = self._text(op, operands)
        return f"{text}  # {label}" if op == "kernel" else text

    def _text(self, op: str, operands: Sequence[int]) -> str:
        word, thing = self._word, self._object
        match op, operands:
            case _, [result, *sources] if op in _ARITHMETIC:
                return f"{word(result)} = {_call(op, map(word, sources))}"
            case _, [result, source, *dim] if op in _READS:
                return f"{word(result)} = {_call(op, [thing(source), *map(str, dim)])}"
            case "kernel", [function, _, *halves]:
                return _call(f"kernel {word(function)}", map(self._sum, halves[::2], halves[1::2]))
            case (("call" | "view"), [result, function, keywords, *arguments]):
                return f"{thing(result)} = {op} {self._host_call(function, keywords, arguments)}"
            case "box", [result, source]:
                return f"{thing(result)} = box({word(source)})"
            case (("list" | "tuple"), [result, *items]):
                return f"{thing(result)} = {_call(op, map(thing, items))}"
            case "item", [result, sequence, index]:
                return f"{thing(result)} = {thing(sequence)}[{index}]"
            case "conform", [tensor, repair, dtype, *layout]:
                sizes, rank = [word(n) for n in layout], len(layout) // 2
                shape, strides = ", ".join(sizes[:rank]), ", ".join(sizes[rank:])
                otherwise = "give up" if thing(repair) == "None" else "repair"
                expected = f"{thing(dtype)}[{shape}] with strides [{strides}]"
                return f"require {thing(tensor)} is {expected}, or {otherwise}"
            case "apart", _:
                spans = zip(operands[::3], operands[1::3], operands[2::3])
                shown = (
                    f"{'written' if w else 'read'} {word(at)}[:{word(size)}]"
                    for at, size, w in spans
                )
                return _call("require apart", shown)
            case "fold", [_, *inputs]:
                return _call("fold", map(thing, inputs))
        return f"{op} {', '.join(map(thing, operands))}"

    def _host_call(self, function: int, keywords: int, arguments: Sequence[int]) -> str:
        names = self._plan.statics[p.table_and_index(keywords)[1]]
        assert isinstance(names, tuple)
        shown, positional = [self._object(x) for x in arguments], len(arguments) - len(names)
        return _call(
            self._object(function), shown[:positional], dict(zip(names, shown[positional:]))
        )

    def _word(self, index: int) -> str:
        word = self._plan.words[index]
        if isinstance(word, p.KernelAddress):
            return word.key
        return f"w{index}" if index in self._computed else str(word)

    def _sum(self, first: int, second: int) -> str:
        terms = [text for text in (self._word(first), self._word(second)) if text != "0"]
        return " + ".join(terms) or "0"

    def _object(self, operand: int) -> str:
        table, index = p.table_and_index(operand)
        if table is p.Table.STATIC:
            return _static(self._plan.statics[index])
        return f"{_PREFIXES[table]}{index}"
