"""Programs that a plausible monitor gets wrong. Some cannot be replayed; all must match eager."""

import contextlib
import copy
import gc
import io
import itertools
import logging
import operator
import random
import weakref

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def _n(f, n=6):
    return [f(torch.randn(3, 4)) for _ in range(n)]


def _sizes(f):
    return [f(torch.randn(n, 4)) for n in (2, 3, 5, 4, 7, 1, 6, 3)]


def _sizes_(f):
    return [f(torch.randn(n, 4)) for n in (2, 3, 3, 3, 5, 4, 7, 1, 6, 3)]


def _try(f):
    try:
        return f()
    except Exception as e:
        return type(e).__name__


def _out(f):
    with contextlib.redirect_stdout(io.StringIO()) as s:
        f()
    return s.getvalue().splitlines()


def _across(f, *cs):
    r = _n(f, 4)
    for c in cs:
        c()
        r += _n(f, 4)
    return r


class _Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.sin(), x, g)


def sum_of_mapped_items(wrap):
    """C code adds up what a mapped lambda returns."""
    return _n(wrap(lambda x: sum(map(lambda t: t.item(), [x.sum(), x.max()]))))


def max_of_mapped_sizes(wrap):
    """C code compares sizes from a mapped lambda."""
    return _sizes(wrap(lambda x: x / sum(map(lambda t: t.size(0), [x, x]))))


def chain_of_mapped_lists(wrap):
    """C code goes through old lists that a lambda hands it."""
    groups = {"a": [1.0], "b": [2.0]}
    f = wrap(lambda x: x * sum(itertools.chain.from_iterable(map(lambda k: groups[k], "ab"))))
    r = _n(f, 3)
    groups["a"].append(4.0)
    return r + _n(f, 3)


def count_from_counter(wrap):
    """itertools.count starts at a varying number."""
    f = wrap(lambda x, n: x * next(itertools.count(n)))
    return [f(torch.ones(2), n) for n in range(6)]


def itemgetter_of_counter(wrap):
    """itemgetter holds a varying index."""
    f = wrap(lambda x, n: x * operator.itemgetter(n)((1, 2, 3, 4, 5, 6)))
    return [f(torch.ones(2), n) for n in range(6)]


def deepcopy_of_buffer(wrap):
    """deepcopy of a tensor that changes."""
    b = torch.zeros(4)

    def p(x):
        old = copy.deepcopy(b)
        b.add_(x[0])
        return old

    return _n(wrap(p))


def dropout_rate_passes_zero(wrap):
    """A scheduled rate is zero when it is first seen to vary."""
    f = wrap(lambda x, p: x + F.dropout(x, p))
    return [f(torch.randn(3, 4), p) for p in (0.5, 0.0, 0.3, 0.2, 0.0)]


def backward_only_in_one_branch(wrap):
    """The trace that forks runs backward; its branch returns a live loss."""
    w = nn.Parameter(torch.ones(4))

    def step(x):
        loss = (x * w).sum()
        if loss > 0:
            loss.backward()
            return loss.detach()
        return loss

    f = wrap(step)
    r = []
    for s in (1, 1, 1, -1, -1, -1, 1, -1):
        w.grad = None
        r.append(f(s * torch.rand(4)))
    return r


def probe_loss_returned(wrap):
    """Backward runs inside for one loss, and outside for another on detached features."""
    body, probe = (nn.Linear(4, 4), nn.Linear(4, 1))

    def step(x):
        z = body(x).tanh()
        z.pow(2).mean().backward()
        return probe(z.detach()).pow(2).mean()

    f = wrap(step)
    for _ in range(6):
        f(torch.randn(3, 4)).backward()
    return probe.weight.grad


def adversarial_loss_returned(wrap):
    """An attack runs inside; the training loss goes backward outside."""
    m = nn.Linear(4, 2)

    def loss(x):
        d = torch.zeros_like(x, requires_grad=True)
        adv = (x + d).clamp(-1, 1)
        (g,) = torch.autograd.grad(m(adv).pow(2).sum(), d)
        return m(adv.detach() + 0.1 * g.sign()).pow(2).mean()

    f = wrap(loss)
    for _ in range(6):
        f(torch.randn(3, 4)).backward()
    return m.weight.grad


def list_filled_after_commit_no_grad(wrap):
    """The same, with a write and a mode in between."""
    w, st = (nn.Parameter(torch.ones(4)), {})

    def p(x):
        st["a"] = acts = []
        w.data = w.data + 1
        y = x * 2
        y[0] = 0
        with torch.no_grad():
            acts.append(y * w)
        return acts[0]

    return _n(wrap(p))


def _logger(name):
    log, stream = logging.getLogger(name), io.StringIO()
    log.handlers, log.propagate = [logging.StreamHandler(stream)], False
    log.setLevel(logging.DEBUG)
    return log, stream


def logged_list_changes_later(wrap):
    """Logging formats its argument at once."""
    log, s = _logger("rv1")

    def p(x):
        seen = []
        for i in range(2):
            seen.append(i)
            log.info("%s", seen)
        return x + 1

    _n(wrap(p))
    return s.getvalue().splitlines()


def logged_tensor_changes_later(wrap):
    """Logging a tensor that needs grad and is then written."""
    log, s = _logger("rv2")
    w = nn.Parameter(torch.ones(4))

    def p(x):
        loss = (x * w).sum()
        log.info("%.3f", loss)
        loss += 1
        return loss

    _n(wrap(p))
    return s.getvalue().splitlines()


def retained_grad_returned(wrap):
    """Grad-CAM: the activation keeps its gradient."""
    m = nn.Linear(4, 4)

    def p(x):
        h = m(x)
        h.retain_grad()
        h.pow(2).sum().backward()
        return h

    return [h.grad for h in _n(wrap(p))]


def isinstance_legacy_type(wrap):
    """Only the dtype of one argument is asked about."""
    f = wrap(lambda x, y: x + 1 if isinstance(y, torch.LongTensor) else x - 1)
    return [f(torch.ones(2), torch.ones(2, dtype=d)) for d in [torch.long] * 3 + [torch.float] * 3]


def numpy_view_of_state(wrap):
    """A tensor made once on an array's memory, and the array written outside."""
    a = np.ones(4, np.float32)
    t = torch.from_numpy(a)

    def p(x):
        t.add_(1)
        return x * float(a[0])

    return _n(wrap(p))


def namespace_printed(wrap):
    """A new namespace is made text."""
    import types

    return _n(wrap(lambda x: str(types.SimpleNamespace(a=x.sum().item()))))


def failure_after_metadata_write(wrap):
    """An input is unsqueezed in place and put back, with a branch between."""

    def p(x):
        x.unsqueeze_(0)
        y = x * 2 if x.sum() > 0 else x * 3
        x.squeeze_(0)
        return y

    return _n(wrap(p), 12)


def pinned_result_is_its_operand(wrap):
    """int(n) and min(n, 9) hand n back; the result is then pinned."""

    def p(x):
        y = x * 2
        return sum((y[i] for i in range(min(y.size(0), 9))))

    return _sizes_(wrap(p))


def inputs_die(wrap):
    """No trace holds a call's tensors."""

    class M(nn.Module):
        def forward(s, x, o):
            prev = getattr(s, "last", None)
            s.last = {"x": x, "o": [o["k"]]}
            return x + 1 if prev is None else x + prev["x"]

    f = wrap(M())
    refs = []
    for _ in range(6):
        x, k = (torch.randn(3), torch.randn(3))
        refs += [weakref.ref(x), weakref.ref(k)]
        f(x, {"k": k})
    del x, k
    gc.collect()
    return [r() is None for r in refs]


def inference_mode_result(wrap):
    """A decorator inside."""
    m = nn.Linear(4, 4)
    return [y.is_inference() for y in _n(wrap(torch.inference_mode()(lambda x: m(x) + 1)))]


def batchnorm_of_one(wrap):
    """Python checks inside F.batch_norm."""
    m = nn.BatchNorm1d(4).requires_grad_(False)
    f = wrap(m)
    return (
        [_try(lambda: f(torch.randn(n, 4))) for n in (2, 3, 4, 1, 5)],
        m.num_batches_tracked,
        m.running_var,
    )


def print_tensor_plain(wrap):
    """An intermediate is printed."""

    def p(x):
        y = x * 2
        print(y)
        print("m", y.mean(), y.shape)
        return y + 1

    return _out(lambda: _n(wrap(p), 4))


def twin_parametrized(wrap):
    """The wrapper is parametrized, which changes its class."""
    f = wrap(nn.Linear(4, 4))
    return _across(f, lambda: nn.utils.parametrizations.weight_norm(f))


def twin_sliced(wrap):
    """A slice of a wrapped Sequential is made by self.__class__."""
    f = wrap(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    return f[:1](torch.randn(3, 4))


def twin_class_called(wrap):
    """type(model)(...) makes another."""
    f = wrap(nn.Linear(4, 4))
    return type(f)(4, 2)(torch.randn(3, 4))


def random_argument_mixed_types(wrap):
    """A sample is sometimes an int and sometimes a float."""
    return _n(wrap(lambda x: torch.tensor(random.sample([1, 2.5], 1)[0]) + 1), 10)


def format_reads_attribute(wrap):
    """A format string reads an attribute in C."""

    class C:
        pass

    c = C()
    c.k = 2
    return _across(wrap(lambda x: (x + 1, "{0.k}".format(c))), lambda: setattr(c, "k", 3))


def grad_fn_is_none(wrap):
    """None from a getter is not checked."""
    f = wrap(lambda x: x * 2 if x.grad_fn is None else x * 3)
    a = torch.ones(2, requires_grad=True)
    return [f(t) for t in (a, a, a, a * 1)]


def base_is_none(wrap):
    """Likewise."""
    f = wrap(lambda x: x * 2 if x._base is None else x * 3)
    a = torch.ones(2)
    return [f(t) for t in (a, a, a, a[:])]


def numpy_draw_as_flag(wrap):
    """The first np.int64 that the process meets."""
    return _n(wrap(lambda x: x * 2 if np.random.choice([0, 1]) else x), 12)


def data_tied_first(wrap):
    """The same, already tied when first recorded."""
    a, b = (nn.Linear(4, 4), nn.Linear(4, 4))
    b.weight.data = a.weight.data

    def p(x):
        y = b(x)
        b.weight.data = a.weight.data
        return y + b(x)

    return _across(wrap(p), lambda: setattr(a.weight, "data", torch.ones(4, 4)))


def history_onto_argument_in_step(wrap):
    """A step adds its loss into the caller's tensor."""
    m = nn.Linear(4, 1)

    def p(x, total):
        m.zero_grad()
        loss = m(x).pow(2).mean()
        loss.backward()
        total += loss

    f = wrap(p)
    r = [torch.zeros(()) for _ in range(5)]
    for t in r:
        f(torch.randn(3, 4), t)
    return r


def module_passed_to_torch(wrap):
    """torch calls a module of its own whose setting changes."""
    d = nn.PairwiseDistance()
    loss = nn.TripletMarginWithDistanceLoss(distance_function=d, margin=9.0)
    return _across(wrap(lambda x: loss(x, x * 2, -x)), lambda: setattr(d, "norm", 1.0))


def custom_op_reads_state(wrap):
    """A Python custom op reads what the call has just set."""
    st = {"k": 0.0}

    @torch.library.custom_op(f"rv::scale{id(st)}", mutates_args=())
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * st["k"]

    def p(x):
        st["k"] = 2.0
        y = scale(x)
        st["k"] = 0.0
        return y

    return _n(wrap(p))


def sum_of_branches_with_inplace(wrap):
    """sum() takes each item before the generator makes the next."""
    branches = nn.ModuleList([nn.Identity(), nn.ReLU(inplace=True)])

    def p(x):
        h = x * 2
        return sum((b(h) for b in branches))

    return _n(wrap(p))


def nested_grad_in_backward(wrap):
    """A Function's backward uses autograd (reversible layers, adjoints)."""
    a = nn.Linear(4, 4)
    f = wrap(lambda x: _Nested.apply(a(x)).sum().backward())
    r = []
    for _ in range(6):
        a.zero_grad()
        f(torch.randn(3, 4))
        r.append(a.weight.grad)
    return r


def alpha_is_one_when_recorded(wrap):
    """Backward runs no op for alpha=1."""
    w = nn.Parameter(torch.ones(4))

    def p(x, k):
        w.grad = None
        torch.add(x, w, alpha=k).pow(2).sum().backward()
        return w.grad

    f = wrap(p)
    return [f(torch.ones(4), k) for k in (0.5, 1.0, 2.0, 3.0)]


def twin_replicated(wrap):
    """DataParallel's replica."""
    return wrap(nn.Linear(4, 4))._replicate_for_data_parallel().in_features
