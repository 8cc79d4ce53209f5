"""Python's own state: containers, objects, classes and the standard library, changed after the
warm-up.
"""

import abc
import bisect
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import gc
import inspect
import io
import itertools
import operator
import os
import random
import re
import sys
import threading
import time
import types
import typing
import weakref

import torch


def _run(f, *args):
    return [f(torch.randn(3, 4), *args) for _ in range(3)]


def _across(f, *changes):
    """Calls before and after each change."""
    seen = _run(f)
    for change in changes:
        change()
        seen += _run(f)
    return seen


def deque_as_window(wrap):
    """A bounded deque is appended to blindly, and another is summed."""
    recent, weights = collections.deque(maxlen=2), collections.deque([1.0, 2.0])

    def program(x):
        recent.append(x.mean())
        return x * sum(weights)

    return _across(wrap(program), weights.popleft, lambda: weights.appendleft(5.0)) + [list(recent)]


def ordered_dict_reordered(wrap):
    """Only the order of an OrderedDict changes."""
    steps = collections.OrderedDict(first=torch.sin, second=torch.exp)
    f = wrap(lambda x: functools.reduce(lambda y, step: step(y), steps.values(), x))
    return _across(f, lambda: steps.move_to_end("first"))


def nested_containers_compared(wrap):
    """C code compares, sorts and prints containers whose inner parts change."""
    table = {"sizes": [[2, 1], [0]], "names": ("a", ["b"])}
    f = wrap(
        lambda x: (
            x + (table["sizes"] == [[2, 1], [0]]),
            sorted(table["sizes"]),
            f"{table}",
            "%s" % [table],
        )
    )
    return _across(f, lambda: table["sizes"][1].append(7), lambda: table["names"][1].clear())


def generator_feeds_builtin(wrap):
    """any() takes the truth of lists that a generator expression yields."""
    groups = [[], []]
    return _across(wrap(lambda x: x + any(group for group in groups)), lambda: groups[1].append(0))


def key_function_reads_state(wrap):
    """max() compares what a key function returns."""
    scores = {"a": [1], "b": [2]}
    return _across(
        wrap(
            lambda x: (
                x * len(max(scores, key=lambda k: scores[k]) * 2) + ord(min(scores, key=scores.get))
            )
        ),
        lambda: scores["a"].insert(0, 9),
    )


def unpacking_into_calls(wrap):
    """Arguments come from a list, a generator and a dict."""
    dims, options = [0, 1], {"keepdim": False}
    f = wrap(
        lambda x: x.permute(*dims).permute(*(d for d in dims)).t().permute(*dims).sum(0, **options)
    )
    return _across(f, dims.reverse, lambda: options.update(keepdim=True))


def slots_and_descriptors(wrap):
    """State sits in a slot, a cached property and a descriptor of the user's."""

    class Scaled:
        def __init__(self):
            self.factor = 2

        def __get__(self, instance, owner):
            return instance.inner.base * self.factor

    class Inner:
        __slots__ = ("base",)

    class Config:
        scaled = Scaled()

        @functools.cached_property
        def offset(self):
            return self.inner.base + 1

    config = Config()
    config.inner = Inner()
    config.inner.base = 1
    f = wrap(lambda x: x * config.scaled + config.offset)
    changes = lambda: setattr(config.inner, "base", 3), lambda: delattr(config, "offset")
    return _across(f, *changes, lambda: setattr(vars(Config)["scaled"], "factor", 5))


def dynamic_attributes(wrap):
    """__getattr__ serves from a dict, and super() finds a method that is then replaced."""

    class Base:
        def apply(self, x):
            return x + 1

    class Options(Base, dict):
        __getattr__ = dict.__getitem__

        def apply(self, x):
            return super().apply(x) * self.gain

    options = Options(gain=2)
    f = wrap(lambda x: options.apply(x))
    return _across(
        f, lambda: options.update(gain=3), lambda: setattr(Base, "apply", lambda self, x: x - 1)
    )


def special_method_added(wrap):
    """A class gains __bool__, then has __call__ replaced."""

    class Gate:
        def __call__(self, x):
            return x * 2

    gate = Gate()
    f = wrap(lambda x: gate(x) if gate else x)
    changes = (
        lambda: setattr(Gate, "__call__", lambda self, x: x * 3),
        lambda: setattr(Gate, "__bool__", lambda _: False),
    )
    return _across(f, *changes)


def class_counter(wrap):
    """A counter on the class is incremented."""

    class Counted:
        calls = 0

        @classmethod
        def note(cls):
            cls.last = "noted"

    def program(x):
        Counted.note()
        return x + Counted.calls

    seen = _across(
        wrap(program), lambda: setattr(Counted, "calls", 4), lambda: delattr(Counted, "last")
    )
    return seen + [Counted.last]


def abstract_class_registered(wrap):
    """A class is registered with an ABC after the warm-up."""

    class Marked(abc.ABC):  # noqa: B024
        pass

    class Thing:
        pass

    thing = Thing()
    f = wrap(
        lambda x: (
            x
            + isinstance(thing, Marked)
            + isinstance([], collections.abc.Sequence | typing.Mapping)
        )
    )
    return _across(f, lambda: Marked.register(Thing))


def thread_local_setting(wrap):
    """A setting is kept in a threading.local."""
    local = threading.local()
    return _across(
        wrap(lambda x: x * getattr(local, "scale", 1)), lambda: setattr(local, "scale", 4)
    )


def weak_reference_dies(wrap):
    """A weak reference is followed, and its target's attribute changes."""

    class Owner:
        scale = 2

    owner = Owner()
    reference = weakref.ref(owner)
    return _across(wrap(lambda x: x * reference().scale), lambda: setattr(owner, "scale", 3))


def insort_is_unknown_c_code(wrap):
    """A C function that the table lacks changes a list; may run python"""
    items = []
    f = wrap(lambda x: (bisect.insort(items, -len(items)), x + items[0])[1])
    return _run(f) + _run(f) + [items]


def enum_and_match(wrap):
    """A match statement takes a dataclass apart."""

    class Kind(enum.IntEnum):
        SUM = 0
        MAX = 1

    @dataclasses.dataclass
    class Pool:
        kind: Kind
        dims: list

    pool = Pool(Kind.SUM, [0])

    def program(x):
        match pool:
            case Pool(Kind.SUM, [dim]):
                return x.sum(dim)
            case Pool(kind=kind):
                return x.amax(kind) + Kind(1).value

    return _across(
        wrap(program), lambda: pool.dims.__setitem__(0, 1), lambda: setattr(pool, "kind", Kind.MAX)
    )


def context_manager_sets_and_restores(wrap):
    """A generator-based context manager changes a setting for the length of a block."""
    state = types.SimpleNamespace(scale=1, entered=0)

    @contextlib.contextmanager
    def scaled(scale):
        before, state.scale = state.scale, scale
        state.entered += 1
        try:
            yield
        finally:
            state.scale = before

    def program(x):
        with scaled(3), contextlib.suppress(KeyError), contextlib.nullcontext():
            x = x * state.scale
            {}["absent"]
        return x + state.scale

    return _across(wrap(program), lambda: setattr(state, "scale", 7)) + [vars(state)]


def exception_caught_on_missing_key(wrap):
    """A KeyError selects a default until the key appears."""
    table = {}

    def program(x):
        try:
            return x * table["scale"]
        except KeyError as error:
            return x + len(error.args[0])

    return _across(wrap(program), lambda: table.update(scale=2))


def copies_of_state(wrap):
    """State is copied, shallow and deep, and the copies are edited and returned."""
    config = types.SimpleNamespace(dims=[0])

    class Options:
        def __init__(self):
            self.extra = {"scale": [2]}

    options = Options()

    def program(x):
        mine = copy.deepcopy(options)
        mine.extra["scale"].append(1)
        return x.sum(copy.copy(config.dims)) * sum(mine.extra["scale"]), mine.extra

    return _across(
        wrap(program), lambda: options.extra["scale"].append(5), lambda: config.dims.append(1)
    )


def itertools_and_operator(wrap):
    """Lazy C iterators go through a list that changes."""
    sizes = [1, 3]

    def program(x):
        ends = list(itertools.accumulate(sizes))
        parts = [x[:, a:b] for a, b in zip(itertools.chain([0], ends), ends)]
        return functools.reduce(operator.add, map(torch.sum, parts)) / functools.reduce(
            operator.mul, sizes
        ), dict(enumerate(sizes))

    return _across(wrap(program), sizes.reverse, lambda: sizes.__setitem__(slice(None), [2, 2]))


def signature_and_regex(wrap):
    """The program inspects a signature and matches a pattern."""
    names = ["layer.3"]

    def scale(x, by=2):
        return x * by

    def program(x):
        index = int(re.match(r"layer\.(\d+)", names[0]).group(1))
        return scale(x, index) if "by" in inspect.signature(scale).parameters else x

    return _across(wrap(program), lambda: names.insert(0, "layer.5"))


def result_holds_itself(wrap):
    """The result is cyclic, and shares a list between two places."""

    def program(x):
        shared = [x + 1]
        result = {"a": shared, "b": shared, "set": {1, 2}, "window": collections.deque([x], 2)}
        result["self"] = result
        return result

    results = _run(wrap(program))
    return [
        [
            r["self"] is r,
            r["a"] is r["b"],
            r["a"],
            r["set"],
            r["window"].maxlen,
            r["a"] is results[0]["a"],
        ]
        for r in results
    ]


def fresh_closure_as_argument(wrap):
    """Each call is handed a new function over a new cell."""
    f = wrap(lambda x, activation: activation(x))
    return [
        f(torch.randn(3), lambda y, by=by: y * by + shift)
        for shift in (0, 0, 1)
        for by in (2, 2, 3)
    ]


def timer_left_behind(wrap):
    """A forward reads the clock and collects garbage, and nothing comes of either."""

    def program(x):
        start = time.time()
        y = x + len(os.path.join("a", "b"))
        gc.collect(0)
        _elapsed = time.time() - start
        return y

    return _run(wrap(program))


def standard_output_written(wrap):
    """The program writes to sys.stdout and flushes it, between prints."""

    def program(x):
        print("sum", end="")
        sys.stdout.write(": ")
        print(x.sum().round())
        sys.stdout.flush()

    with contextlib.redirect_stdout(io.StringIO()) as stream:
        _run(wrap(program))
    return stream.getvalue()


def floats_summed_from_a_generator(wrap):
    """From Python 3.12 on, sum makes up for the rounding of floats."""
    return _run(
        wrap(lambda x: (sum(0.1 for _ in range(10)) == 1, sum(n for n in (1, 0.1, 2, 0.2, x, 0.3))))
    )


def partial_with_a_gap(wrap):
    """From Python 3.14 on, a partial can leave its first argument open."""
    config, gap = types.SimpleNamespace(scale=2), getattr(functools, "Placeholder", None)
    read = functools.partial(getattr, gap, "scale") if gap else operator.attrgetter("scale")
    return _across(wrap(lambda x: x * read(config)), lambda: setattr(config, "scale", 3))


def stack_of_managers(wrap):
    """ExitStack asks for the current exception, with sys.exception from Python 3.13 on."""

    def program(x):
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            return x + 1

    return _run(wrap(program))


def copies_keep_their_settings(wrap):
    """A copy takes a defaultdict's factory and a deque's limit with it."""
    state = types.SimpleNamespace(
        table=collections.defaultdict(int), window=collections.deque([1], 2)
    )

    def program(x):
        window = state.window.copy()
        window.extend([2, 3, 4])
        return x + state.table.copy()["absent"] + len(window)

    limits = [
        functools.partial(setattr, state, "window", collections.deque([1], limit))
        for limit in (3, 4, 1)
    ]
    return _across(
        wrap(program), lambda: setattr(state.table, "default_factory", lambda: 5), *limits
    )


def getters_as_arguments(wrap):
    """Each call is handed an itemgetter, and two tuples that are sometimes one."""
    f = wrap(lambda x, pick, a, b: pick(x) + (a is b))
    first, second, a, b = operator.itemgetter(0), operator.itemgetter(1), ([],), (None, [])
    twin = (a[0],)
    rows = [(first, a, a), (second, a, a), (second, a, twin), (second, a, b)]
    return [_run(f, *row) for row in rows]


def pattern_calls_back(wrap):
    """re.sub calls a function that reads state."""
    state = types.SimpleNamespace(text="a")
    f = wrap(lambda x: (x + 1, re.sub("1", lambda match: state.text, "a1")))
    return _across(f, lambda: setattr(state, "text", "bb"))


def protocol_comes_to_hold(wrap):
    """An object gains the attribute that a runtime protocol asks for."""

    @typing.runtime_checkable
    class Scaled(typing.Protocol):
        scale: float

    config = types.SimpleNamespace()
    return _across(
        wrap(lambda x: x + isinstance(config, Scaled)), lambda: setattr(config, "scale", 2.0)
    )


def hidden_python_reads_state(wrap):
    """A cached function raises, and a generator's subclass draws what it is told; may run python"""
    table = {}

    class Loaded(random.Random):
        def random(self):
            return table["odds"]

    generator, look_up = Loaded(), functools.cache(lambda key: table[key])

    def catches(x):
        try:
            return x * look_up("scale")
        except KeyError:
            return x + 1

    def draws(x):
        table["odds"] = 0.25
        drawn = generator.uniform(0, 1)
        table["odds"] = 0.75
        return x + drawn

    return _across(wrap(catches), lambda: table.update(scale=2)), _run(wrap(draws))


def keyword_default_changes_again(wrap):
    """A keyword-only default takes a third value, after it was seen to vary."""

    def program(x, *, scale=1):
        return x * scale

    changes = [functools.partial(program.__kwdefaults__.update, scale=scale) for scale in (2, 3)]
    return _across(wrap(program), *changes)
