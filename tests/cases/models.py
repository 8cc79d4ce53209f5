"""Torch as research code uses it: old APIs, sizes that vary, text made of tensors, and autograd."""

import contextlib
import heapq
import io
import math
import warnings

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


def math_of_tensors(wrap):
    """Functions of math take tensors, and a legacy constructor takes an item."""
    return _run(wrap(lambda x: (math.isnan(x.sum()), x * math.exp(x.mean()), torch.FloatTensor([x.max().item()]))))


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
        return x + 1, str(x.shape), str(x.max()), repr(x.min().item()), "{top:.2f}".format(top=x.max().item())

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


def penalty_scaled_by_a_schedule(wrap):
    """A number that varies is in a gradient which is differentiated again; may run python"""
    layer = nn.Linear(4, 2)

    def step(x, scale):
        (gradient,) = torch.autograd.grad((layer(x) * scale).square().sum(), layer.weight, create_graph=True)
        layer.zero_grad()
        gradient.square().mean().backward()
        return layer.weight.grad

    f = wrap(step)
    return [f(torch.randn(3, 4), 0.9**power) for power in range(1, 6)]


def context_keeps_python_objects(wrap):
    """A Function keeps a shape that varies, a list of its own that backward empties, and a dict that changes later."""
    options = {"scale": 2.0}

    class Total(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, options):
            ctx.shape, ctx.stack, ctx.options, ctx.scratch = x.shape, [3.0], options, x
            del ctx.scratch
            return x.sum()

        @staticmethod
        def backward(ctx, gradient):
            scale = ctx.stack.pop() * ctx.options["scale"] + hasattr(ctx, "scratch")
            return gradient.new(ctx.shape).fill_(scale), None

    f, seen = wrap(lambda x: Total.apply(x, options)), []
    for rows in (2, 2, 3, 4, 5):
        total = f(x := torch.randn(rows, 4, requires_grad=True))
        options["scale"] += 1
        seen += torch.autograd.grad(total, x)
    return seen


def context_keeps_a_list_that_grows(wrap):
    """The program appends to a list after a Function has kept it; may run python"""

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, users):
            ctx.users = users
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * len(ctx.users), None

    def program(x):
        y = Scale.apply(x, users := [])
        users.append("head")
        return y.sum()

    f, x = wrap(program), torch.ones(2, requires_grad=True)
    return [torch.autograd.grad(f(x), x) for _ in range(3)]


def input_normalised_in_place(wrap):
    """Backward needs an input that the call wrote twice."""
    layer = nn.Conv2d(2, 2, 3)

    def program(x):
        x -= 0.5
        x /= 2
        return layer(x)

    f = wrap(program)
    return [torch.autograd.grad(f(torch.rand(1, 2, 4, 4)).sum(), layer.weight) for _ in range(3)]


def written_input_changed_before_backward(wrap):
    """The call writes part of an input that backward needs, and the caller then writes it again."""
    layer, seen = nn.Conv2d(2, 2, 3), []

    def program(x):
        x[:, 0].sub_(0.5)
        return layer(x)

    f = wrap(program)
    for _ in range(3):
        total = f(x := torch.rand(1, 2, 4, 4)).sum()
        x.zero_()
        try:
            seen += torch.autograd.grad(total, layer.weight)
        except RuntimeError as error:
            seen.append("modified by an inplace operation" in str(error))
    return seen


def backward_would_fail_but_is_never_run(wrap):
    """A result that backward needs is changed in place, and nothing warns."""
    layer = nn.Linear(4, 4)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        return _run(wrap(lambda x: layer(x).sigmoid().mul_(2))), len(seen)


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
