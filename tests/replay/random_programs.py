"""Small random programs, random changes of state between their calls, and the comparison with
eager.

A program reads and writes every kind of Python state, makes views and aliases, branches on values,
and may raise.
"""

import collections
import contextvars
import types

import torch

import graphtap

PRELUDE = """
class Base:
    margin = 1
    def method(self, t): return t + self.margin
class Thing(Base):
    def __init__(self): self.scale, self.buffer = 2, torch.ones(3)
class Slotted:
    __slots__ = ("count",)
def helper(t, by=2): return t * by
def other(t, by=2): return t - by
def make_cell():
    held = 1
    def get(): return held
    def put(new):
        nonlocal held
        held = new
    return get, put
get, put = make_cell()
G, table, items, flags, queue = 1, {"a": 1, "b": 2}, [1, 2], {1}, collections.deque([1], 3)
thing, spare, slotted = Thing(), Thing(), Slotted()
variable = contextvars.ContextVar("v", default=1)
slotted.count, weight, log = 0, torch.arange(3.0), []
"""
NUMBERS = (
    "G; n; table['a']; table.get('c', 0); len(table); "
    "sum(table.values()); items[0]; items[-1]; len(items); "
    "max(items); thing.scale; thing.margin; arg.scale; "
    "getattr(thing, 'extra', 0); slotted.count; get(); "
    "variable.get(); len(queue); int(1 in flags); int('c' in table); "
    "int(arg is thing); int(x is y); x.shape[0]; "
    "len(y); int(x.sum().item()); 2; int(isinstance(arg, Thing)); int(torch.is_grad_enabled()); "
    "len(next(iter(table))); int(bool(flags))"
).split("; ")
TENSORS = (
    "x; y; a; b; weight; thing.buffer; arg.buffer; {t} + {t}; {t} * {n}; "
    "{t} - {n}; helper({t}); thing.method({t}); "
    "{t}[:]; {t}.flip(0); {t}.view(-1); {t}.clone(); "
    "{t}.contiguous(); {t} + torch.rand(3); {t}.detach(); "
    "torch.where({t} > {n}, x, y); {t} + x[x > 0].sum(); {t} + weight[{n}]; {t}.roll({n}); "
    "{t} + torch.tensor([{n}])"
).split("; ")
STATEMENTS = (
    "a = {t}; b = {t}; a = {t}; b = {t}; n = {n} + 1; n = {n} % "
    "3; ({t}).add_({n}); ({t})[0] = {n}; "
    "({t})[1:].mul_(-1); ({t})[x > 1] = 0; G = {n}; table['a'] = {n}; "
    "table['c'] = {n}; table.pop('c', None); "
    "items.append({n}); items[0] = {n}; flags.add({n}); "
    "queue.append({n}); thing.scale = {n}; arg.scale = {n}; "
    "thing.buffer = {t}; slotted.count += 1; put({n}); "
    "log.append({t}); log.append(f'''{{{n}}}!'''); "
    "Base.margin = {n}; variable.set({n}); assert {n} != 3; n = 6 // "
    "{n}; table.update(b={n}); items.reverse(); "
    "del thing.extra"
).split("; ")
BLOCKS = (
    "if {n} > 1:\n{s}; if ({t}).sum() > 2:\n{s}\nelse:\n{s}; for _ in range({n} % 3):\n{s}; "
    "for n in list(items)[:2]:\n{s}; try:\n{s}\nexcept (IndexError, "
    "AssertionError, RuntimeError):\n{s}; "
    "with torch.no_grad():\n{s}"
).split("; ")
CHANGES = (
    "G = {k}; n = {k}; table['a'] = {k}; table['c'] = {k}; "
    "table.pop('c', None); table = dict(b=2, a={k}); "
    "items.append({k}); items[0] = {k}; items = [{k}]; flags ^= {{1}}; "
    "queue.append({k}); thing.scale = {k}; "
    "thing.extra = {k}; thing.margin = {k}; Base.margin = {k}; thing "
    "= Thing(); arg = thing; arg = spare; "
    "arg = Thing(); put({k}); arg = types.SimpleNamespace(scale=2, "
    "buffer=torch.ones(3)); slotted.count = {k}; "
    "variable.set({k}); helper.__defaults__ = ({k},); helper.__code__ = other.__code__; "
    "Thing.method = lambda self, t: -t; weight.add_(1); weight = "
    "weight.double(); thing.buffer = weight; "
    "thing.__dict__ = dict(scale={k}, buffer=weight + 1); x = y; y = x[:]; y = weight; "
    "x = torch.tensor([{k}.0, -1, 2]); x = torch.arange(6.0)[::2]; x = "
    "x.long(); x = x[:1]; x = torch.ones(2, 3); "
    "torch.set_grad_enabled({k} > 1); thing.__class__ = Base; Thing.__len__ = lambda self: 0"
).split("; ")
STATE = "G table items flags queue log weight x y".split()


class Filler(dict):
    def __init__(self, choose, depth):
        self.choose, self.depth = choose, depth

    def __missing__(self, kind):
        choose, deeper = self.choose, Filler(self.choose, self.depth + 1)
        if kind == "t":
            return f"({choose(TENSORS if self.depth < 2 else TENSORS[:7]).format_map(deeper)})"
        if kind == "s":
            return "    " + statement(choose, self.depth + 1).replace("\n", "\n    ")
        return choose(NUMBERS) if kind == "n" else choose([0, 1, 2, 3])


def statement(choose, depth=0):
    forms = BLOCKS if depth < 2 and choose([False, False, False, True]) else STATEMENTS
    return choose(forms).format_map(Filler(choose, depth))


def make_case(choose):
    """The program's source, and the change before each call. `choose` picks one item of a list."""
    body = [statement(choose) for _ in range(choose([1, 2, 3, 4]))]
    body = ["global G", "a, b = x, y", *body, "return a, {t}, {n}".format_map(Filler(choose, 0))]
    source = "def program(x, y, arg, n):\n    " + "\n".join(body).replace("\n", "\n    ")
    changes = [choose(CHANGES).format_map(Filler(choose, 0)) for _ in range(5)]
    return source, ["", "", "\n".join(changes[:2]), "", "\n".join(changes[2:])]


def described(thing):
    if isinstance(thing, torch.Tensor):
        return thing.dtype, thing.shape, repr(thing.double().round(decimals=3).add(0).tolist())
    if isinstance(thing, dict):
        return [(key, described(item)) for key, item in thing.items()]
    return (
        [described(item) for item in thing]
        if isinstance(thing, list | tuple | collections.deque)
        else repr(thing)
    )


_PRELUDE = compile(
    PRELUDE + "x, y, arg, n = torch.tensor([1.0, 2, 3]), torch.ones(3), spare, 1",
    "<prelude>",
    "exec",
)


def history(source, changes, wrap):
    """All that can be seen after each call, and the wrapped program."""
    space = {"torch": torch, "collections": collections, "contextvars": contextvars, "types": types}
    exec(_PRELUDE, space)
    exec(source, space)
    program, seen = wrap(space["program"]), []
    torch.default_generator.manual_seed(0)
    with torch.enable_grad():
        for change in changes:
            exec(change, space)
            given = [space[name] for name in ("x", "y", "arg", "n")]
            try:
                result = program(*given)
                result = (
                    result,
                    [
                        part is other
                        for part in result[:2]
                        for other in (*given[:2], space["weight"])
                    ],
                )
            except Exception as error:
                result = type(error)
            objects = [
                vars(space["thing"]),
                vars(space["arg"]),
                space["slotted"].count,
                space["Base"].margin,
            ]
            seen.append(
                described(
                    [
                        result,
                        *map(space.get, STATE),
                        *objects,
                        space["get"](),
                        space["variable"].get(),
                    ]
                )
            )
    return [*seen, described(torch.rand(1))], program


def compare(source, changes, backend="reference"):
    """Whether graphtap agrees with eager, and how many calls it replayed."""
    expected, _ = contextvars.Context().run(history, source, changes, lambda program: program)
    actual, fast = contextvars.Context().run(
        history, source, changes, graphtap.compile(backend=backend)
    )
    return actual == expected, graphtap.explain(fast).hits
