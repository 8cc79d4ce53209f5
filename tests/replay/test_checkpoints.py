"""Activation checkpointing: a step is replayed whole, and still computes its activations twice."""

import functools

import pytest
import torch
from scenarios import as_in_eager
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import graphtap

both_forms = pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def blocks(*last):
    return nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), *last) for _ in range(2))


def train(wrap, layers, forward, *, between=lambda index: None, wraps_step=True):
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
    forward = forward if wraps_step else wrap(forward)

    def step(x):
        optimizer.zero_grad()
        loss = forward(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss

    step, losses = wrap(step) if wraps_step else step, []
    for index in range(6):
        between(index)
        losses.append(step(torch.randn(3, 4, requires_grad=True)))
    return losses, dict(layers.state_dict()), torch.rand(2)


def through(layers, **options):
    def forward(x):
        for layer in layers:
            x = checkpoint(layer, x, **options)
        return x

    return forward


@both_forms
@pytest.mark.parametrize(
    ("backend", "keeps_draws"), [("native", True), ("reference", False)], ids=["same", "anew"]
)
def test_dropout(reentrant, backend, keeps_draws):
    def scenario(wrap):
        layers = blocks(nn.Dropout(), nn.Linear(4, 4))
        forward = through(layers, use_reentrant=reentrant, preserve_rng_state=keeps_draws)
        return train(wrap, layers, forward)

    as_in_eager(scenario, hits=3, backend=backend)


@both_forms
@pytest.mark.filterwarnings("ignore:None of the inputs")  # of an inner block, under no_grad
def test_nested_under_autocast(reentrant):
    def scenario(wrap):
        layers = blocks(nn.Dropout())
        inner = through(layers, use_reentrant=reentrant)

        def forward(x):
            with torch.autocast("cpu"):
                return checkpoint(lambda y: inner(y).sin() * x.detach(), x, use_reentrant=reentrant)

        return train(wrap, layers, forward)

    as_in_eager(scenario, hits=3, backend="reference")


def test_a_branch_after_a_reentrant_checkpoint_of_an_input():
    def scenario(wrap):
        layer = nn.Linear(4, 4)

        def step(x):
            checkpoint(layer, x, use_reentrant=True).sum().backward()
            return x.grad * 2 if x.grad.sum() < 1e9 else x.grad

        fast = wrap(step)
        return [fast(torch.randn(4, requires_grad=True)) for _ in range(4)]

    as_in_eager(scenario, hits=2, backend="reference")


def test_a_layer_that_autocast_casts_once_and_an_op_that_it_leaves_alone():
    def scenario(wrap):
        layer = nn.Linear(4, 4)

        def block(x):
            return torch.cdist(layer(x), layer(x + 1), compute_mode="use_mm_for_euclid_dist")

        forward = torch.autocast("cpu")(through([block], use_reentrant=False))
        return train(wrap, layer, forward)

    as_in_eager(scenario, hits=3, backend="reference")


@pytest.mark.parametrize("stops_early", [True, False])
@pytest.mark.parametrize(
    "make_last",
    [lambda: nn.BatchNorm1d(4), lambda: nn.ReLU(inplace=True), nn.Dropout, lambda: Square.apply],
    ids=["statistics", "in place", "draws", "function"],
)
def test_recomputation_does_as_much_as_in_eager(make_last, stops_early):
    def scenario(wrap):
        first, last, log = nn.Linear(4, 4), make_last(), []
        layers = nn.ModuleList([first, *([last] if isinstance(last, nn.Module) else [])])

        def block(x):
            log.append("begun")
            y = last(first(x))
            log.append("ended")
            return y + 1

        with set_checkpoint_early_stop(stops_early):
            options = {"use_reentrant": False, "preserve_rng_state": False}
            return train(wrap, layers, through([block], **options)), log

    as_in_eager(scenario, hits=3, backend="reference")


@both_forms
def test_recomputation_reads_state_as_it_is_by_then(reentrant):
    def scenario(wrap):
        layer, state = nn.Linear(4, 4), {"forward": 1.0, "backward": 2.0}

        def block(x, *, shift):
            return (layer(x) * state[state["now"]] + shift).sin()

        def forward(x):
            state["now"] = "forward"
            y = checkpoint(functools.partial(block, shift=x.detach()), x, use_reentrant=reentrant)
            state["now"] = "backward"
            return y

        return train(wrap, layer, forward, between=lambda i: state.update(backward=2.0 + i // 4))

    as_in_eager(scenario, hits=2, backend="reference")


def test_a_graph_that_backward_keeps_is_not_recomputed_by_us():
    def scenario(wrap):
        layer, log = nn.Linear(4, 4), []

        def step(x):
            loss = checkpoint(lambda y: log.append(1) or layer(y).sin(), x, use_reentrant=False)
            loss.sum().backward(retain_graph=True)
            return loss

        step = wrap(step)
        for _ in range(4):
            step(torch.ones(4)).sum().backward()
        return log, layer.weight.grad

    as_in_eager(scenario, says="still needs autograd", backend="reference")


def test_with_backward_outside_the_rest_of_the_model_is_replayed():
    def scenario(wrap):
        layers, head = blocks(nn.Dropout()), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.GELU())
        forward = through(layers, use_reentrant=False)
        return train(wrap, layers, lambda x: head(forward(x)), wraps_step=False)

    as_in_eager(scenario, says="does not run backward itself", backend="reference")
    as_in_eager(scenario, says="head (Sequential): ", backend="reference")


@both_forms
@pytest.mark.parametrize("autocast", [False, True])
def test_no_stage_computes_a_block_twice_or_recomputes_two(reentrant, autocast):
    stages, names = [], ["erf", "atan", "asinh"]  # none is in a formula of backward

    def backend(module, _):
        ops = [str(node.target).removeprefix("aten.").split(".")[0] for node in module.graph.nodes]
        stages.append([op for op in ops if op in names])
        return module

    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    functions = [
        lambda x, layer=layer, op=op: op(layer(x)).exp()
        for layer, op in zip(layers, (torch.erf, torch.atan, torch.asinh))
    ]

    def forward(x):
        with torch.autocast("cpu", enabled=autocast):
            return through(functions, use_reentrant=reentrant)(x)

    train(lambda step: graphtap.compile(step, backend=backend), layers, forward)
    assert list(filter(None, stages)) == [names, *([name] for name in reversed(names))]


def test_other_hooks_on_saved_tensors_run_as_python():
    def scenario(wrap):
        layer = nn.Linear(4, 4)

        def forward(x):
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
                return layer(x)

        return train(wrap, layer, forward)

    as_in_eager(scenario, says="hooks on the tensors that autograd saves", backend="reference")


@pytest.mark.parametrize("between", ["nothing", "a draw", "a write"])
def test_restoring_the_generator(between):
    def program(x):
        state = torch.get_rng_state()
        if between == "a draw":
            x = x + torch.rand(3)
        elif between == "a write":
            state.copy_(other)
        torch.set_rng_state(state)
        return x + torch.rand(3)

    def scenario(wrap):
        fast = wrap(program)
        return [(fast(torch.ones(3)), torch.rand(1)) for _ in range(4)]

    other = torch.Generator().manual_seed(1).get_state()
    as_in_eager(scenario, hits=3, backend="reference")
