"""Python that compiles to other instructions from one version of CPython to the next."""

import types

import numpy as np
import torch
from torch import nn


def _across(f, *changes):
    """Calls before and after each change."""
    seen = []
    for change in (lambda: None, *changes):
        change()
        seen += [f(torch.randn(3, 4)) for _ in range(3)]
    return seen


def slices_of_state(wrap):
    """One list is read through a slice, and another written through one."""
    weights, last, cut = [1.0, 2.0, 3.0], [0, 0, 0], types.SimpleNamespace(at=1)

    def program(x):
        last[cut.at :] = [x.sum()]
        return x * sum(weights[cut.at :]) + weights[:1][0]

    changes = (
        lambda: weights.append(4.0),
        lambda: setattr(cut, "at", 2),
        lambda: weights.__setitem__(0, 7.0),
    )
    return _across(wrap(program), *changes) + [last]


def slices_by_sizes_that_vary(wrap):
    """A size bounds slices of a tensor, a tuple and a string."""

    def program(x):
        n = x.shape[0]
        y = x.clone()
        y[: n - 1] = 0
        return y[1:n], (1, 2, 3, 4, 5, 6)[:n], "abcdefg"[n:], +n

    f = wrap(program)
    return [f(torch.randn(n, 4)) for n in (2, 2, 3, 3, 4, 4, 5, 3)]


def base_class_changes_under_super(wrap):
    """A method and a class attribute are reached by super(), with and without arguments."""

    class Base(nn.Module):
        scale = 2.0

        def forward(self, x):
            return x + 1

    class Derived(Base):
        def forward(self, x):
            return super().forward(x) * super(Derived, self).scale

    changes = (
        lambda: setattr(Base, "scale", 3.0),
        lambda: setattr(Base, "forward", lambda self, x: x - 1),
    )
    return _across(wrap(Derived()), *changes)


def bound_methods_kept_in_variables(wrap):
    """Bound methods are called later, with keywords and with unpacked arguments."""

    class Scaler:
        factor = 2.0

        def scale(self, x, *, by=1.0):
            return x * self.factor * by

    scaler, table = Scaler(), {"by": 3.0}

    def program(x):
        scale, get = scaler.scale, table.get
        return scale(x, by=get("by")) + scale(*[x], **table) + get(*("shift", 0.0))

    return _across(
        wrap(program), lambda: table.update(by=4.0), lambda: setattr(scaler, "factor", 5.0)
    )


def comparisons_decide_branches(wrap):
    """A comparison's truth is taken at once: of tensors, of arrays that vary, of sizes and of
    chains.
    """

    def program(x, limit):
        y = x + 1 if x.sum() > 0 else x - 1
        y = y * 2 if limit > 0.5 else y
        return y * 3 if 2 < x.shape[0] <= 4 and not x.shape[0] == 3 else y

    f = wrap(program)
    steps = [
        (2, 1.0, 0.1),
        (2, 1.0, 0.2),
        (3, 1.0, 0.3),
        (3, 1.0, 0.4),
        (3, 1.0, 0.9),
        (4, -1.0, 0.9),
        (4, -1.0, 0.8),
    ]
    return [f(torch.full((n, 4), fill), np.array([limit])) for n, fill, limit in steps * 2]


def numbers_in_formatted_text(wrap):
    """Varying numbers and state are formatted plainly, converted, and with a width that is itself
    state.
    """
    style = types.SimpleNamespace(width=6, names=["a"])

    def program(x):
        n = x.shape[0]
        return x * 2, f"{n} {n!r} {n!s:>3} {n / 3:{style.width}.2f} {style.names} {style.names!r}"

    f = wrap(program)
    seen = [f(torch.randn(n, 4)) for n in (2, 2, 3, 3, 4)]
    return seen + _across(f, lambda: setattr(style, "width", 9), lambda: style.names.append("b"))


def comprehensions_and_folded_generators(wrap):
    """Comprehensions run in the frame or in their own, and all(), any() and tuple() may become
    loops.
    """
    scales, limit = [1.0, 2.0], types.SimpleNamespace(most=5.0)

    def program(x):
        parts = {str(i): x * s for i, s in enumerate(scales)}
        later = [lambda: s * 2 for s in scales]
        is_small = all(s < limit.most for s in scales) and not any(s < 0 for s in scales)
        return tuple(p + later[0]() for p in parts.values()), is_small, len({s for s in scales})

    return _across(wrap(program), lambda: scales.append(2.0), lambda: setattr(limit, "most", 1.5))


def context_manager_changes_its_methods(wrap):
    """A `with` block's methods are replaced on the class."""

    class Scale:
        def __enter__(self):
            return 2.0

        def __exit__(self, *_):
            log.append("left")

    manager, log = Scale(), []

    def program(x):
        with torch.no_grad(), manager as factor:
            return x * factor

    changes = (
        lambda: setattr(Scale, "__enter__", lambda _: 3.0),
        lambda: setattr(Scale, "__exit__", lambda *_: None),
    )
    return _across(wrap(program), *changes) + [log]


def instructions_with_wide_arguments(wrap):
    """A function has so many names and so long a loop that its instructions need prefixes."""
    state = types.SimpleNamespace(**{f"n{i}": float(i) for i in range(300)})
    body = "".join(f"        total += state.n{i}\n" for i in range(300))
    space = {"state": state}
    source = f"def program(x):\n    total = 0\n    for _ in range(2):\n{body}    return x * total"
    exec(compile(source, __file__, "exec"), space)
    return _across(
        wrap(space["program"]),
        lambda: setattr(state, "n299", -1.0),
        lambda: setattr(state, "n130", -1.0),
    )


def attribute_written_in_a_hot_loop(wrap):
    """The interpreter has specialised the write that changes an attribute between calls."""

    class Settings:
        def __init__(self):
            self.name, self.log = "sin", None

        def choose(self, name):
            self.name = name

    def program(x):
        settings.log = [x]
        return getattr(x, settings.name)()

    settings = Settings()
    for _ in range(200):
        Settings().choose("sin"), settings.choose("sin")
    return _across(
        wrap(program), lambda: settings.choose("cos"), lambda: settings.choose("tan")
    ) + [settings.log]


def call_that_gets_no_object(wrap):
    """A class's `__call__` is a static method, and is replaced."""

    class Double:
        __call__ = staticmethod(lambda x: x * 2)

    double = Double()
    return _across(
        wrap(lambda x: double(x)), lambda: setattr(Double, "__call__", staticmethod(torch.sin))
    )
