"""Torch as research code uses it: old APIs, sizes that vary, and text made of tensors."""

import bisect
import contextlib
import io
import math
import warnings

import torch
import torch.nn.functional as F
from torch import nn


def _run(f, *args):
    return [f(torch.randn(3, 4), *args) for _ in range(3)]


def _across(f, *changes):
    """Calls before and after each change."""
    seen = _run(f)
    for change in changes:
        change()
        seen += _run(f)
    return seen


def operator_fails_only_sometimes(wrap):
    """A factorisation fails during the warm-up, and later succeeds."""

    def program(x):
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return -x

    f = wrap(program)
    return [f(torch.eye(2) * sign) for sign in (-1, -1, -1, 1, 1, -1)]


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
        return (zero + x * torch.Tensor(values) + torch.FloatTensor(4).fill_(1)).type(
            torch.FloatTensor
        )[:, index]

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
            torch.tensor([x.min(), x.max()])
            + torch.tensor([x.sum().item(), 1.0])
            + x.new_tensor(x[0, :2].tolist())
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
        f(torch.randn(a, 4), torch.randn(b, 4))
        for a, b in [(2, 2), (2, 2), (3, 3), (4, 4), (1, 4), (1, 1), (5, 5)]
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
    return (
        seen + [f(both[:4], both[2:]) for _ in range(3)] + [f(torch.zeros(4), torch.zeros(4)), both]
    )


def sparse_weight(wrap):
    """A sparse matrix held as state is multiplied with, and replaced."""
    state = {"adjacency": torch.eye(3).to_sparse()}
    f = wrap(lambda x: torch.sparse.mm(state["adjacency"], x).relu())
    return _across(f, lambda: state.update(adjacency=torch.ones(3, 3).to_sparse()))


def default_dtype_changed(wrap):
    """The default dtype changes after the warm-up."""
    try:
        return _across(
            wrap(lambda x: (torch.ones(2), torch.arange(2) / 2)),
            lambda: torch.set_default_dtype(torch.float64),
        )
    finally:
        torch.set_default_dtype(torch.float32)


def tensors_formatted(wrap):
    """Text is made from tensors and items in each of Python's ways."""
    f = wrap(
        lambda x: (
            f"{x.sum():.3f} {x[0]}",
            "{:.2f}".format(x.max().item()),
            "%.1f %d" % (x.min(), len(x)),
        )
    )
    return _run(f) + _run(f)


def fast_path_after_unknown_code(wrap):
    """An encoder keeps its fused path when the call has already turned out not to be replayable;
    may run python"""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    padding = torch.tensor([[False, False, True]])
    f = wrap(lambda x: (bisect.insort([], 0), encoder(x[None], src_key_padding_mask=padding))[1])
    with torch.no_grad():
        return _run(f) + _run(f)


def math_of_tensors(wrap):
    """Functions of math take tensors, and a legacy constructor takes an item."""
    return _run(
        wrap(
            lambda x: (
                math.isnan(x.sum()),
                x * math.exp(x.mean()),
                torch.FloatTensor([x.max().item()]),
            )
        )
    )


def shape_of_an_input_changed(wrap):
    """An argument is given another shape in place, and a buffer is transposed on each call."""
    grid = torch.arange(6.0).view(2, 3)

    def program(x):
        before = x * 2
        x.unsqueeze_(0).transpose_(1, 2)
        return before, x + grid.t_().size(0), x

    f = wrap(program)
    return _run(f), _run(f), grid


def squeeze_in_place_at_another_size(wrap):
    """A squeeze_ that did nothing when recorded does something, and has to be undone."""
    f = wrap(lambda x: x.squeeze_() * 2)
    inputs = [torch.randn(rows, 4) for rows in (2, 3, 4, 5, 1)]
    return list(map(f, inputs)), inputs


def data_swapped_and_put_back(wrap):
    """A weight is binarised for the length of the call."""
    layer = nn.Linear(4, 2)

    def program(x):
        full = layer.weight.data
        layer.weight.data = full.sign()
        y = layer(x)
        layer.weight.data = full
        return y

    return _run(wrap(program)), layer.weight


def message_of_a_caught_error(wrap):
    """The program keeps the text of an error, which names a size that varies."""

    def program(x):
        try:
            return x.view(7, -1)
        except RuntimeError as error:
            return x + 1, str(error)

    f = wrap(program)
    return [f(torch.randn(rows, 4)) for rows in (2, 2, 3, 4, 5)]


def text_from_builtins(wrap):
    """str(), repr() and format() with keywords are given sizes, items and tensors that vary."""

    def program(x):
        return (
            x + 1,
            str(x.shape),
            str(x.max()),
            repr(x.min().item()),
            "{top:.2f}".format(top=x.max().item()),
        )

    f = wrap(program)
    return [f(torch.randn(rows, 4)) for rows in (2, 2, 3, 4, 5)]


def legacy_constructors_sized_by_data(wrap):
    """Typed tensors take a size that depends on the data, and a nested list of items."""

    def program(x):
        kept = x[x > -0.5]
        ones, zeros = torch.FloatTensor(kept.size()).fill_(1), kept.new(len(kept), 2).zero_()
        return kept + ones, zeros, torch.FloatTensor(x.tolist())

    return _run(wrap(program))


def warning_from_inside_torch(wrap):
    """A deprecated function warns on each call."""
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        return _run(wrap(lambda x: x + torch.range(0, 3)))


class _Tally(nn.Module):
    seen: list[int]

    def __init__(self):
        super().__init__()
        self.seen = [0]

    def forward(self, x):
        self.seen.append(1)
        return x + len(self.seen)


def scripted_module_keeps_a_list(wrap):
    """A scripted module appends to its own list, and a branch after it changes; may run python"""
    scripted = torch.jit.script(_Tally())
    f = wrap(lambda x: y if (y := scripted(x)).sum() > 0 else -y)
    return [f(torch.tensor([start])) for start in (1.0, 1.0, -50.0)]


def scripted_module_then_sizes(wrap):
    """The program asks about the result of a scripted module."""
    scripted = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Dropout()))

    def program(x):
        y = scripted(x)
        return y.flatten() if y.dim() == 2 and y.sum() < 1e9 else y

    return _run(wrap(program))
