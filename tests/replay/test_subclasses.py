"""Tensor subclasses that keep their data in inner tensors, and custom ops composed in Python."""

import pytest
import torch
import torch.nn.functional as F
from scenarios import as_in_eager, outcome
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

import graphtap

aten = torch.ops.aten
SETTINGS = {"gain": 1.0, "products": 0}


class Scaled(torch.Tensor):
    """Integers and a scale. It has only a `__torch_dispatch__`."""

    def __new__(cls, ints, scale, offset=0):
        return torch.Tensor._make_wrapper_subclass(
            cls, ints.shape, strides=ints.stride() if ints.dim() == 2 else None, dtype=scale.dtype
        )

    def __init__(self, ints, scale, offset=0):
        self.ints, self.scale, self.offset = ints, scale, offset

    def __tensor_flatten__(self):
        return ["ints", "scale"], self.offset

    @classmethod
    def __tensor_unflatten__(cls, inner, offset, shape, strides):
        return cls(inner["ints"], inner["scale"], offset)

    def dense(self):
        return (self.ints + self.offset) * self.scale * SETTINGS["gain"]

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        first = args[0]
        if func in (aten.detach.default, aten.t.default):
            view = cls(func(first.ints), first.scale, first.offset)
            return return_and_correct_aliasing(func, args, kwargs, view)
        if func is aten.copy_.default:
            first.ints.copy_(args[1].ints), first.scale.copy_(args[1].scale)
            return first
        return func(*tree_map_only(cls, cls.dense, args), **kwargs)


class Quantised(Scaled):
    """It takes `linear` before the dispatcher does, and quantises the input too."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            x, weight, *bias = args
            SETTINGS["products"] += 1
            rows = quantised(x)
            product = rows.dense().reshape(-1, rows.shape[-1]) @ weight.dense().t()
            return product.view(*rows.shape[:-1], weight.size(0)) + bias[0]
        if func is torch.Tensor.__float__:
            return float(args[0].scale) * 2
        if func is torch.trace:
            return memoryview(args[0].ints.numpy()).nbytes
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def quantised(x, cls=Quantised):
    return cls((x * 16).round().to(torch.int8), torch.full((), 1 / 16))


def model_of(cls):
    model = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 4)).requires_grad_(False)
    for layer in model[::2]:
        layer.weight = nn.Parameter(quantised(layer.weight, cls), requires_grad=False)
    return model


@pytest.fixture(autouse=True)
def _settings():
    yield
    SETTINGS.update(gain=1.0, products=0)


CHANGES = {
    "inner tensor written": lambda model: model[0].weight.ints.add_(1),
    "inner tensor swapped": lambda model: setattr(model[0].weight, "scale", torch.tensor(0.5)),
    "metadata": lambda model: setattr(model[2].weight, "offset", 3),
    "global": lambda model: SETTINGS.update(gain=2.0),
    "written through": lambda model: model.load_state_dict(model_of(Scaled).state_dict()),
    "weight swapped": lambda model: setattr(model[0], "weight", model_of(Quantised)[0].weight),
    "ordinary weight": lambda model: setattr(model[0], "weight", nn.Linear(8, 6).weight),
}


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("cls", [Scaled, Quantised])
def test_no_change_gives_a_stale_result(cls, freeze):
    def scenario(wrap):
        SETTINGS.update(gain=1.0, products=0)
        fast, seen = wrap(model := model_of(cls)), []
        for change in CHANGES.values():
            with torch.no_grad():
                seen += [fast(torch.randn(2, 3, 8)) for _ in range(3)]
                change(model)
                seen += [fast(torch.randn(2, 3, 8)), SETTINGS["products"]]
        return seen

    as_in_eager(scenario, hits=18, freeze=freeze)


def test_the_backend_gets_aten_ops_on_the_inner_tensors():
    graphs = []

    def backend(module, examples):
        graphs.append((module, examples))
        return module

    fast, x = graphtap.compile(model := model_of(Scaled), backend=backend), torch.randn(3, 8)
    for _ in range(3):
        assert_close(fast(x), model(x))
    ((module, examples),) = graphs
    assert {type(example) for example in examples} == {torch.Tensor, nn.Parameter}
    assert sum(example.dtype is torch.int8 for example in examples) == 2
    assert aten.addmm.default in {node.target for node in module.graph.nodes}


@pytest.mark.parametrize(("cls", "hits"), [(Quantised, 5), (Scaled, 1)])
def test_sizes_stay_open_unless_torch_decides_on_them_unseen(cls, hits):
    def scenario(wrap):
        SETTINGS["products"] = 0
        fast = wrap(lambda x: model(x) + model[0].weight.shape[0])
        model = model_of(cls)
        return [fast(torch.randn(2, length, 8)) for length in (3, 4, 5, 6, 7, 8, 9, 4)]

    as_in_eager(scenario, hits=hits, backend="reference")


def test_a_call_that_is_one_op_keeps_sizes_open():
    def scenario(wrap):
        table = quantised(torch.randn(9, 4), Scaled)
        fast = wrap(lambda ids: F.embedding(ids, table))
        return [fast(torch.randint(9, (length,))) for length in range(2, 8)]

    as_in_eager(scenario, hits=4, backend="reference")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_subclass_as_argument_and_as_result(mode):
    def scenario(wrap):
        fast = wrap(lambda x: quantised(x.sin() * x.shape[0]))
        with mode():
            results = [fast(quantised(torch.randn(rows, 2, 2))) for rows in (2, 2, 2, 3, 3)]
        return [[type(y), y.shape, y.is_inference(), vars(y)] for y in results]

    as_in_eager(scenario, hits=3, backend="reference")


def test_a_number_that_a_subclass_computes():
    def scenario(wrap):
        weight, seen = quantised(torch.randn(4)), []
        fast = wrap(lambda x: x * float(weight))
        for scale in (1, 1, 1, 3, 3):
            weight.scale.fill_(scale)
            seen.append(fast(torch.randn(4)))
        return seen

    as_in_eager(scenario, hits=3, backend="reference")


def test_a_pure_function_may_use_a_subclass():
    def scenario(wrap):
        weight = quantised(torch.randn(4, 4))
        product = graphtap.pure(lambda x: x @ weight)
        fast = wrap(lambda x: product(x.sin()))
        return [fast(torch.randn(2, 4)) for _ in range(3)]

    as_in_eager(scenario, hits=2, backend="reference")


def test_subclasses_nest():
    def scenario(wrap):
        weight = Scaled(torch.ones(4, 4, dtype=torch.int8), quantised(torch.randn(4, 4)))
        fast, seen = wrap(lambda x: torch.mm(x, weight)), []
        for _ in range(4):
            seen.append(fast(torch.randn(2, 4)))
            weight.scale.copy_(quantised(torch.randn(4, 4)))
        return seen

    as_in_eager(scenario, hits=3, freeze=True)


def test_gradients_flow_through_a_torch_function():
    def scenario(wrap):
        model, seen = model_of(Quantised), []
        model[2].bias.requires_grad_()
        fast = wrap(model)
        for _ in range(5):
            fast(torch.randn(3, 8)).square().sum().backward()
            seen.append(model[2].bias.grad.clone())
        return seen

    as_in_eager(scenario, hits=3, backend="reference")


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x @ weight.dense()

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.saved_tensors[0].t(), None


def test_a_function_that_takes_a_subclass():
    def scenario(wrap):
        weight = quantised(torch.randn(4, 4))
        fast = wrap(lambda x: Product.apply(x, weight))
        return [fast(torch.randn(2, 4)) for _ in range(4)]

    as_in_eager(scenario, hits=3, backend="reference")


pure_product = graphtap.pure(torch.mm)
REFUSED = {
    "autograd records aten.mm": lambda x, weight: torch.mm(x.requires_grad_(), weight),
    "autograd records Product": lambda x, weight: Product.apply(x.requires_grad_(), weight),
    "writes in place": lambda x, weight: weight.copy_(quantised(x, Scaled)).dense(),
    "cannot follow what _version does": lambda x, weight: x + weight._version,
    "cannot watch": lambda x, weight: pure_product(x, weight),
    "graphtap cannot see": lambda x, weight: x + torch.trace(quantised(x)),
    "cannot make again": lambda x, weight: weight.t(),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_replayed_runs_as_python(cause):
    def scenario(wrap):
        weight = quantised(torch.randn(4, 4), Scaled)
        fast = wrap(lambda x: REFUSED[cause](x * 2, weight))
        return [outcome(fast, torch.randn(4, 4)) + 0 for _ in range(4)]

    as_in_eager(scenario, says=cause, backend="reference")


def test_a_capture_has_the_inner_tensors_as_parameters(tmp_path):
    model, x = model_of(Quantised), torch.randn(3, 8)
    graph = graphtap.capture(model, torch.randn(3, 8))
    assert graph["0.weight.ints"].kind == "parameter"
    graph.save(tmp_path / "model.json", weights=True)
    graph.save(tmp_path / "model.html")
    assert_close(graphtap.load(tmp_path / "model.json")(x), model(x))


def test_a_capture_takes_and_gives_subclasses():
    def program(x):
        return quantised(x.sin())

    graph, x = graphtap.capture(program, quantised(torch.randn(3))), quantised(torch.randn(3))
    assert type(graph(x)) is Quantised
    assert_close(graph(x).dense(), program(x).dense())


def composite(kernel):
    library = torch.library.Library("graphtap_composite", "FRAGMENT")
    library.define("rows(Tensor x, SymInt count) -> Tensor")
    library.impl("rows", kernel, "CompositeImplicitAutograd")
    return library


def test_a_custom_op_that_is_composed_in_python():
    def scenario(wrap):
        fast, seen = wrap(lambda x: torch.ops.graphtap_composite.rows(x, x.size(1)).sum(0)), []
        for activation in (torch.sin, torch.cos):
            library = composite(lambda x, count, f=activation: f(x[:count]) * SETTINGS["gain"])
            for SETTINGS["gain"], columns in [(1.0, 2)] * 2 + [(1.0, 3), (3.0, 3), (3.0, 2)]:
                seen.append(fast(torch.randn(4, columns)))
            library._destroy()
        return seen

    as_in_eager(scenario, hits=1, backend="reference")
