"""Python as people write it: each kind of state that the monitor knows, changed after the warm-up."""

import abc
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import gc
import heapq
import inspect
import io
import itertools
import math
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

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint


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
    f = wrap(lambda x: (x + (table["sizes"] == [[2, 1], [0]]), sorted(table["sizes"]), f"{table}", "%s" % [table]))
    return _across(f, lambda: table["sizes"][1].append(7), lambda: table["names"][1].clear())


def generator_feeds_builtin(wrap):
    """any() takes the truth of lists that a generator expression yields."""
    groups = [[], []]
    return _across(wrap(lambda x: x + any(group for group in groups)), lambda: groups[1].append(0))


def key_function_reads_state(wrap):
    """max() compares what a key function returns."""
    scores = {"a": [1], "b": [2]}
    return _across(
        wrap(lambda x: x * len(max(scores, key=lambda k: scores[k]) * 2) + ord(min(scores, key=scores.get))),
        lambda: scores["a"].insert(0, 9),
    )


def unpacking_into_calls(wrap):
    """Arguments come from a list, a generator and a dict."""
    dims, options = [0, 1], {"keepdim": False}
    f = wrap(lambda x: x.permute(*dims).permute(*(d for d in dims)).t().permute(*dims).sum(0, **options))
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
    return _across(f, lambda: options.update(gain=3), lambda: setattr(Base, "apply", lambda self, x: x - 1))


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

    seen = _across(wrap(program), lambda: setattr(Counted, "calls", 4), lambda: delattr(Counted, "last"))
    return seen + [Counted.last]


def abstract_class_registered(wrap):
    """A class is registered with an ABC after the warm-up."""

    class Marked(abc.ABC):  # noqa: B024
        pass

    class Thing:
        pass

    thing = Thing()
    f = wrap(lambda x: x + isinstance(thing, Marked) + isinstance([], collections.abc.Sequence | typing.Mapping))
    return _across(f, lambda: Marked.register(Thing))


def thread_local_setting(wrap):
    """A setting is kept in a threading.local."""
    local = threading.local()
    return _across(wrap(lambda x: x * getattr(local, "scale", 1)), lambda: setattr(local, "scale", 4))


def weak_reference_dies(wrap):
    """A weak reference is followed, and its target's attribute changes."""

    class Owner:
        scale = 2

    owner = Owner()
    reference = weakref.ref(owner)
    return _across(wrap(lambda x: x * reference().scale), lambda: setattr(owner, "scale", 3))


def numpy_constants(wrap):
    """A numpy array and numpy scalars are computed with, and the array is edited."""
    mean = np.array([0.1, 0.2, 0.3, 0.4], dtype=np.float32)

    def program(x):
        scale = np.sqrt(np.prod(x.shape)) / np.linalg.norm(mean)
        return (x - torch.from_numpy(mean)) * scale + torch.tensor(np.arange(4)[::-1].copy()) + mean.max()

    return _across(wrap(program), lambda: mean.__setitem__(0, 5))


def numpy_state_written(wrap):
    """The program counts in a numpy array; may run python"""
    counts = np.zeros(2)

    def program(x):
        counts[0] += 1
        return x * counts[0]

    f = wrap(program)
    return _run(f) + _run(f) + [counts]


def heap_is_unknown_c_code(wrap):
    """A C function that the table lacks changes a list; may run python"""
    heap = []
    f = wrap(lambda x: (heapq.heappush(heap, -len(heap)), x + heap[0])[1])
    return _run(f) + _run(f) + [heap]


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

    return _across(wrap(program), lambda: pool.dims.__setitem__(0, 1), lambda: setattr(pool, "kind", Kind.MAX))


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


def operator_fails_only_sometimes(wrap):
    """A factorisation fails during the warm-up, and later succeeds."""

    def program(x):
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return -x

    f = wrap(program)
    return [f(torch.eye(2) * sign) for sign in (-1, -1, -1, 1, 1, -1)]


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

    return _across(wrap(program), lambda: options.extra["scale"].append(5), lambda: config.dims.append(1))


def itertools_and_operator(wrap):
    """Lazy C iterators go through a list that changes."""
    sizes = [1, 3]

    def program(x):
        ends = list(itertools.accumulate(sizes))
        parts = [x[:, a:b] for a, b in zip(itertools.chain([0], ends), ends)]
        return functools.reduce(operator.add, map(torch.sum, parts)) / functools.reduce(operator.mul, sizes), dict(
            enumerate(sizes)
        )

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


def modules_made_in_forward(wrap):
    """Stateless modules and a slice of a Sequential are made on each call."""
    body = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    f = wrap(lambda x: nn.Softmax(dim=1)(body[:2](x)) + nn.MSELoss()(x, x * 2))
    return _across(f, lambda: body.__setitem__(1, nn.Tanh()))


def legacy_constructors(wrap):
    """Old code makes Variables and typed tensors."""
    values = [1.0, 2.0, 3.0, 4.0]

    def program(x):
        zero = torch.autograd.Variable(x.data.new(3, 4).zero_())
        index = torch.LongTensor([3, 0])
        return (zero + x * torch.Tensor(values) + torch.FloatTensor(4).fill_(1)).type(torch.FloatTensor)[:, index]

    return _across(wrap(program), values.reverse)


def distribution_sampled(wrap):
    """torch.distributions validates, samples and scores."""

    def program(x):
        normal = torch.distributions.Normal(x, F.softplus(x))
        choice = torch.distributions.Categorical(logits=x)
        return normal.log_prob(normal.rsample()), choice.sample(), choice.entropy()

    f = wrap(program)
    return _run(f) + _run(f)


def tensor_from_tensors(wrap):
    """Tensors are made from lists that hold tensors and items."""
    f = wrap(
        lambda x: (
            torch.tensor([x.min(), x.max()]) + torch.tensor([x.sum().item(), 1.0]) + x.new_tensor(x[0, :2].tolist())
        )
    )
    return _run(f) + _run(f)


def lengths_read_by_pointer(wrap):
    """tensor_split reads its indices with no op that shows it."""
    f = wrap(lambda x, at: [part.sum() * part.shape[0] for part in x.tensor_split(at)])
    return [f(torch.arange(6.0), torch.tensor([at])) for at in (2, 2, 2, 4, 1, 2)]


def rank_changes_with_size(wrap):
    """squeeze() and broadcasting behave differently once a size is 1."""

    def program(x, y):
        wide, _ = torch.broadcast_tensors(x, y)
        return x.squeeze().dim(), wide.sum(), x.sum(), x.unbind(0)[-1], len(x.chunk(3))

    f = wrap(program)
    return [
        f(torch.randn(a, 4), torch.randn(b, 4)) for a, b in [(2, 2), (2, 2), (3, 3), (4, 4), (1, 4), (1, 1), (5, 5)]
    ]


def sizes_leave_through_c(wrap):
    """Sizes are used as keys, bounds, text and results of __len__."""
    table = {n: n * 10 for n in range(9)}

    class Rows:
        def __init__(self, x):
            self.x = x

        def __len__(self):
            return self.x.shape[0]

    def program(x):
        n = x.size(0)
        return (
            table[n],
            [1] * n,
            "abcdefghi"[:n],
            f"{n:03d}",
            len(Rows(x)),
            {n},
            n in (3, 4),
            sum(s for s in x.shape),
            math.comb(n, 2),
            -n // 2,
        )

    f = wrap(program)
    return [f(torch.randn(n, 2)) for n in (2, 2, 3, 4, 5, 3, 2)]


def number_changes_type(wrap):
    """max() and ** give an int for some arguments and a float for others."""
    f = wrap(lambda x, n: (x * max(n, 2.5), isinstance(max(n, 2.5), int), type(2**n).__name__))
    return [f(torch.arange(3), n) for n in (3, 3, 4, 5, 1, -1, 6)]


def prints_tensors_and_then_writes(wrap):
    """A tensor is printed before it is changed."""

    def program(x):
        print("before", x.round(), [x.shape, 1], sep="|")
        return x.mul_(10)

    f = wrap(program)
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        seen = _run(f) + _run(f)
    return seen + [stream.getvalue()]


def result_holds_itself(wrap):
    """The result is cyclic, and shares a list between two places."""

    def program(x):
        shared = [x + 1]
        result = {"a": shared, "b": shared, "set": {1, 2}, "window": collections.deque([x], 2)}
        result["self"] = result
        return result

    results = _run(wrap(program))
    return [
        [r["self"] is r, r["a"] is r["b"], r["a"], r["set"], r["window"].maxlen, r["a"] is results[0]["a"]]
        for r in results
    ]


def fresh_closure_as_argument(wrap):
    """Each call is handed a new function over a new cell."""
    f = wrap(lambda x, activation: activation(x))
    return [f(torch.randn(3), lambda y, by=by: y * by + shift) for shift in (0, 0, 1) for by in (2, 2, 3)]


def module_as_argument(wrap):
    """Different modules of one architecture are passed in."""
    f = wrap(lambda x, layer: layer(x))
    layers = [nn.Linear(4, 2), nn.Linear(4, 2), nn.Linear(4, 2, bias=False)]
    with torch.no_grad():
        return [_run(f, layer) for layer in layers * 2]


def written_input_aliases_another(wrap):
    """Two arguments come to share memory, and one of them is written."""
    f = wrap(lambda a, b: (a.add_(1), b * 2)[1])
    seen, both = [f(torch.zeros(4), torch.zeros(4)) for _ in range(3)], torch.zeros(6)
    return seen + [f(both[:4], both[2:]) for _ in range(3)] + [f(torch.zeros(4), torch.zeros(4)), both]


def sparse_weight(wrap):
    """A sparse matrix held as state is multiplied with, and replaced."""
    state = {"adjacency": torch.eye(3).to_sparse()}
    f = wrap(lambda x: torch.sparse.mm(state["adjacency"], x).relu())
    return _across(f, lambda: state.update(adjacency=torch.ones(3, 3).to_sparse()))


def default_dtype_changed(wrap):
    """The default dtype changes after the warm-up."""
    try:
        return _across(
            wrap(lambda x: (torch.ones(2), torch.arange(2) / 2)), lambda: torch.set_default_dtype(torch.float64)
        )
    finally:
        torch.set_default_dtype(torch.float32)


def second_derivative_through_the_call(wrap):
    """The caller differentiates twice, and with batched gradients."""
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh())
    f, seen = wrap(lambda x: model(x)), []
    for _ in range(4):
        x = torch.randn(3, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(f(x).square().sum(), x, create_graph=True)
        seen += torch.autograd.grad(slope.square().sum(), [x, model[0].weight])
    model.eval()
    return seen + [torch.autograd.functional.jacobian(f, torch.randn(3, 4), vectorize=True) for _ in range(3)]


def gradient_of_a_returned_intermediate(wrap):
    """The caller asks for the gradient of one result with respect to another."""
    layer = nn.Linear(4, 4)

    def program(x):
        hidden = layer(x).tanh()
        return hidden, hidden.square().sum()

    f = wrap(program)
    return [torch.autograd.grad(loss, hidden) for hidden, loss in _run(f) + _run(f)]


def function_saves_an_intermediate(wrap):
    """A Function saves a mask of its own making, and a hook reverses a gradient."""

    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x > 0)
            return x.abs()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    def program(x):
        y = Gate.apply(x)
        y.register_hook(lambda grad: -2 * grad)
        return y.square().sum()

    f = wrap(program)
    return [torch.autograd.grad(f(x), x) for x in [torch.randn(4, requires_grad=True) for _ in range(5)]]


def numpy_arrays_that_vary(wrap):
    """Arrays are passed in, drawn, and made from tensors."""

    def program(observation):
        x = torch.from_numpy(observation).float() + torch.Tensor(np.random.normal(0, 1, (3, 4)))
        values = x.numpy()
        return x[np.random.permutation(3)], values.max(axis=0) * 2, bool(np.isnan(values).any()), values.shape

    f = wrap(program)
    return [f(np.random.rand(3, 4)) for _ in range(6)] + [f(np.full((3, 4), np.nan))]


def tensors_formatted(wrap):
    """Text is made from tensors and items in each of Python's ways."""
    f = wrap(lambda x: (f"{x.sum():.3f} {x[0]}", "{:.2f}".format(x.max().item()), "%.1f %d" % (x.min(), len(x))))
    return _run(f) + _run(f)


def fast_path_after_unknown_code(wrap):
    """An encoder keeps its fused path when the call has already turned out not to be replayable; may run python"""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    padding = torch.tensor([[False, False, True]])
    f = wrap(lambda x: (heapq.heapify([]), encoder(x[None], src_key_padding_mask=padding))[1])
    with torch.no_grad():
        return _run(f) + _run(f)


def loss_printed_in_a_step(wrap):
    """A training step prints its loss, with the name of its grad_fn."""
    layer = nn.Linear(4, 1)

    def step(x):
        loss = layer(x).square().mean()
        loss.backward()
        print(loss.round(decimals=2))

    f = wrap(step)
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        _run(f) + _run(f)
    return stream.getvalue(), layer.weight.grad


def recurrent_layer_trained(wrap):
    """An LSTM is trained inside the call, and differentiated outside another."""
    lstm = nn.LSTM(4, 4)
    optimizer = torch.optim.RMSprop(lstm.parameters(), lr=1e-3)

    def step(x):
        optimizer.zero_grad()
        loss = lstm(x)[0].square().mean()
        loss.backward()
        optimizer.step()
        return loss

    f, g = wrap(step), wrap(lambda x: lstm(x)[0])
    return _run(f) + _run(f) + [torch.autograd.grad(y.sum(), lstm.weight_ih_l0) for y in _run(g)]


def numpy_objects_written_in_python(wrap):
    """mgrid, r_ and ndindex get numbers that come from tensors, and a list that grows; may run python"""
    table, indices = [1.0], np.ndindex(9)
    programs = [
        lambda x: np.mgrid[0 : int((x > 0).sum()), 0:2],
        lambda x: np.r_[table, 1.0],
        lambda x: np.matrix(table).tolist(),
        lambda x: next(indices),
        lambda x: list(np.ndindex(int((x > 0).sum()))),
        lambda x: [item for _, item in np.ndenumerate(x.numpy())],
        lambda x: np.vectorize(lambda item: 2 * item)(x.numpy()),
    ]
    return [_across(wrap(program), lambda: table.append(2.0)) for program in programs]


def numpy_weights_from_a_target(wrap):
    """A loss fills, scales, takes apart and goes through arrays that it makes from a tensor."""

    def program(x):
        target, weights = np.array(x), np.ones((3, 4))
        weights[0] = 3
        weights[target > 0] = x.max().item()
        weights /= weights.sum()
        rows, columns = np.where(target > -9)
        sums = torch.Tensor([index + row.sum() for index, row in enumerate(target)])
        return np.abs(target).max() * np.exp(x) * torch.from_numpy(weights), x[rows, columns], sums

    return _run(wrap(program))


def numpy_write_shows_elsewhere(wrap):
    """A view, an iterator and a tensor each see a later write of a number that varies; may run python"""

    def program(x, make, alias, read):
        array = make(x)
        other = alias(array)
        array[0] = x.sum().item()
        return read(other)

    makers = lambda x: np.zeros(4), lambda x: x.numpy().sum(0)
    aliases = (lambda array: array[:2], np.copy), (iter, next), (torch.from_numpy, torch.clone)
    return [_run(wrap(program), make, *pair) for make in makers for pair in aliases]


def indices_shuffled(wrap):
    """A new list and a new array of indices are shuffled in place."""

    def program(x):
        rows, columns = list(range(3)), np.arange(4)
        random.shuffle(rows)
        np.random.shuffle(columns)
        return x[rows][:, columns], rows

    return _run(wrap(program)) + [random.random(), np.random.rand()]


def math_of_tensors(wrap):
    """Functions of math take tensors, and a legacy constructor takes an item."""
    return _run(wrap(lambda x: (math.isnan(x.sum()), x * math.exp(x.mean()), torch.FloatTensor([x.max().item()]))))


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


def attention_kernel_chosen(wrap):
    """Only the kernel that the block chooses has a second derivative."""
    layer = nn.Linear(4, 4)

    def program(x):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*[layer(x)[None, None]] * 3)

    slopes = [torch.autograd.grad(y.square().sum(), layer.weight, create_graph=True)[0] for y in _run(wrap(program))]
    return [torch.autograd.grad(slope.sum(), layer.weight) for slope in slopes], torch.backends.cuda.flash_sdp_enabled()


def checkpoints_without_gradients(wrap):
    """Both kinds of checkpoint get a closure over a tensor."""

    def program(x):
        scale = x.sum()
        return [checkpoint(lambda y: y * scale, x, use_reentrant=flag) for flag in (False, True)]

    with torch.no_grad():
        return _run(wrap(program))


def checkpoint_of_a_closure(wrap):
    """A Function keeps a new closure over a module for its backward."""
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    f = wrap(lambda x: checkpoint(lambda y: second(y).tanh(), first(x), use_reentrant=True))
    sum(_run(f)).sum().backward()
    return first.weight.grad, second.weight.grad


def floats_summed_from_a_generator(wrap):
    """From Python 3.12 on, sum makes up for the rounding of floats."""
    return _run(wrap(lambda x: (sum(0.1 for _ in range(10)) == 1, sum(n for n in (1, 0.1, 2, 0.2, x, 0.3)))))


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
