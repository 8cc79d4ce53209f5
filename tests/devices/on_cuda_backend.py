"""The backend "cuda", beside eager. test_mock.py runs this in its own process.

It uses the mock accelerator, unless GRAPHTAP_TEST_DEVICE is "cuda".
"""

import copy
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from devices import mock_cuda
from torch import fx, nn

import graphtap
from graphtap.backends.cuda import driver, graphs, stretches
from graphtap.backends.cuda.target import Kernel

DEVICE = os.environ.get("GRAPHTAP_TEST_DEVICE", "mock")
DRIVER = mock_cuda.install() if DEVICE == "mock" else driver.driver_for(torch.device(DEVICE, 0))
on_the_mock = pytest.mark.skipif(DEVICE != "mock", reason="it looks inside the mock")


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """Of kernels that Python launches, of captures, and of launches of graphs."""
    torch.manual_seed(0)
    found = Counter()
    counted = {"kernels": (Kernel, "__call__"), "captures": (graphs._Graph, "__init__")}
    for name, (owner, method) in {**counted, "graphs": (graphs._Graph, "run")}.items():

        def counting(*args, name=name, real=getattr(owner, method)):  # noqa: B008
            found[name] += 1
            return real(*args)

        monkeypatch.setattr(owner, method, counting)
    return found


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def compiled(program, **options):
    return graphtap.compile(program, backend="cuda", fullgraph=True, **options)


def assert_close(results, expected, **tolerances):
    def on_host(tree):
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)

    torch.testing.assert_close(on_host(results), on_host(expected), equal_nan=True, **tolerances)


def network(width=16):
    layers = [nn.Linear(width, 24), nn.LayerNorm(24), nn.GELU(), nn.Linear(24, 24), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(24, 4), nn.Softmax(-1)).to(DEVICE)


# Kernels


def loops(x, y, index):
    return (
        F.silu(x) * y.T[:, :1] + x.clamp(max=0.5).abs().sqrt(),
        F.layer_norm(x, x.shape[1:]),
        x.softmax(0),
        x.log_softmax(1).amax(0),
        *(x * 2).max(1),
        y.sum(),
        torch.where(x > 0, x, y.T).flip(0).to(torch.int8),
        (x[index] > 0).any(1),
        torch.cat([x.tril(), -x]) + torch.arange(x.shape[1], device=x.device),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_kernels_at_any_size(dtype, counts):
    fast = compiled(loops, dynamic=True)
    for rows, columns in [(5, 70), (5, 70), (33, 3), (2, 1100)]:
        index = torch.randint(-rows, rows, (7,)).to(DEVICE)
        inputs = random(rows, columns, dtype=dtype), random(columns, rows, dtype=dtype), index
        tolerances = {} if dtype is torch.float32 else {"rtol": 0.02, "atol": 0.02}
        assert_close(fast(*inputs), loops(*inputs), **tolerances)
    assert counts["kernels"] >= 3 * 9


def test_a_long_sum_is_shared_between_blocks_and_keeps_a_nan(counts):
    def program(x):
        return x.sum(), x.mean(0), x.amax(), (x * x.log()).amin(0)

    fast, x = compiled(program), random(2048, 40)
    for _ in range(2):
        assert_close(fast(x), program(x), rtol=1e-4, atol=1e-4)
    assert counts["kernels"] > 4


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_wrap_around(dtype, counts):
    def program(x):
        return x + 1 > x, (x * 48271 - x).long(), (-x).abs()

    limits = torch.iinfo(dtype)
    fast, x = compiled(program), torch.tensor([limits.max, limits.min, 7], dtype=dtype).to(DEVICE)
    for _ in range(2):
        assert_close(fast(x), program(x))
    assert counts["kernels"]


def test_a_reduction_reads_an_input_as_it_was_before_the_kernel_wrote_it(counts):
    def program(x, total):
        y = x.mul_(2).softmax(1) * total
        total.add_(x.sum(1, keepdim=True))
        return y, x, total

    fast = compiled(program)
    for _ in range(4):
        x, total = random(5, 70), random(5, 1)
        assert_close(fast(x.clone(), total.clone()), program(x, total), rtol=1e-4, atol=1e-4)
    assert counts["kernels"]


@on_the_mock
def test_an_index_out_of_range_is_an_error():
    fast, x = compiled(lambda x, index: x[index] + 1), random(3, 4)
    for _ in range(2):
        fast(x, torch.tensor([2]).to(DEVICE))
    with pytest.raises(IndexError):
        fast(x, torch.tensor([3]).to(DEVICE))


# Graphs


@torch.no_grad()
def test_outputs_belong_to_the_caller_and_inputs_may_move(counts):
    first, second = network(), network()
    fast = compiled(first), compiled(second)
    inputs = [random(3, 16) for _ in range(6)]
    results = [[each(x) for each in fast] for x in inputs]
    assert_close(results, [[first(x), second(x)] for x in inputs])
    assert (counts["captures"], counts["graphs"]) == (2, 8)


@torch.no_grad()
def test_a_weight_is_read_where_it_is_and_may_be_replaced(counts):
    model, x = network(), random(3, 16)
    fast = compiled(model)
    for step in range(8):
        model[0].weight.mul_(1.1)
        if step >= 4:
            model[3].weight.data = random(24, 24)
        assert_close(fast(x), model(x))
    assert (counts["captures"], counts["graphs"]) == (2, 6)


@torch.no_grad()
def test_writes_reach_inputs_at_any_address_and_views_stay_views(counts):
    model, total = network(), torch.zeros(4, device=DEVICE)

    def program(x):
        y = model(x)
        total.add_(y.sum(0))
        return x.mul_(2)[1], y, y.T

    fast, inputs = compiled(program), [random(3, 16) for _ in range(5)]
    expected = sum(model(x).sum(0) for x in inputs)
    for calls, x in enumerate(inputs, 1):
        before = x.clone()
        row, y, transposed = fast(x)
        assert_close(x, before * 2)
        assert row.data_ptr() == x[1].data_ptr() and transposed.data_ptr() == y.data_ptr()
        assert (x._version, total._version) == (1, calls)
    assert_close(total, expected)
    assert counts["graphs"] == 3


def test_backward_outside_the_call_gets_the_values_of_its_own_forward(counts):
    model, inputs = network(), [random(3, 16) for _ in range(5)]

    def gradients(forward):
        losses = [forward(x).square().sum() for x in inputs]
        return [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]

    fast = compiled(model)
    for _ in range(2):
        assert_close(gradients(fast), gradients(model))
    assert counts["graphs"]


def test_a_thread_runs_a_stretch_plainly_before_it_captures_it(counts):
    model, x = network(), random(3, 16)
    fast = torch.no_grad()(compiled(model))
    fast(x), fast(x)
    with ThreadPoolExecutor(1) as other:
        for captures in (0, 1):
            assert_close(other.submit(fast, x).result(), model(x))
            assert counts["captures"] == captures


@torch.no_grad()
def test_the_gaps_in_an_input_count_towards_what_a_graph_may_copy(monkeypatch, counts):
    monkeypatch.setattr(graphs, "MOST_COPIED_BYTES", 1000)
    model, inputs = network(), [random(3, 1000)[:, :16] for _ in range(5)]
    fast = compiled(model)
    assert_close([fast(x) for x in inputs], [model(x) for x in inputs])
    assert counts["kernels"] and not counts["captures"]


def test_a_seed_in_uint64_is_copied_without_foreach(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_copy_")
    target, seed = (torch.tensor([n, n], dtype=torch.uint64).to(DEVICE) for n in (0, 5))
    graphs._copy([(target, seed)])
    assert target.tolist() == [5, 5]


@pytest.mark.parametrize(("dropout", "is_captured"), [((), True), ((0.0,), True), ((0.1,), False)])
def test_efficient_attention_with_dropout_is_in_no_graph(dropout, is_captured):
    graph, op = fx.Graph(), torch.ops.aten._scaled_dot_product_efficient_attention.default
    x = graph.placeholder("x")
    x.meta["val"] = value = random(1, 1, 8, 8)
    node = graph.call_function(op, (x, x, x, None, True, *dropout))
    assert (stretches.obstacle(node, value.device) is None) == is_captured


@torch.no_grad()
def test_an_op_that_reads_beyond_its_tensor_gets_no_graph(counts):
    model = network()

    def program(x):
        return model(x.as_strided((4, 16), x.stride()))

    fast = compiled(program)
    for _ in range(4):
        assert_close(fast(x := random(4, 16)[:3]), program(x))
    assert counts["kernels"] and not counts["graphs"]


def test_a_training_step_is_one_graph_whatever_its_learning_rate_and_draws(counts):
    def train(wrap, model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=DEVICE == "cuda")
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = model(F.dropout(x, 0.3)).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        torch.manual_seed(1)
        losses = []
        for number in range(12):
            if number == 8:
                counts.clear()
            losses.append(step(random(8, 16)))
            schedule.step()
        return losses, list(model.parameters()), torch.rand(2, device=DEVICE)

    model = network()
    expected = train(lambda step: step, copy.deepcopy(model))
    assert_close(train(compiled, model), expected, rtol=1e-4, atol=1e-5)
    assert counts == {"graphs": 4}


@torch.no_grad()
def test_a_scalar_on_the_cpu_may_change(counts):
    model, x = network(), random(3, 16)

    def program(x, temperature):
        return model(x / temperature)

    fast = compiled(program)
    for temperature in torch.linspace(1, 2, 6):
        assert_close(fast(x, temperature.clone()), program(x, temperature))
    assert (counts["captures"], counts["graphs"]) == (1, 4)


@torch.no_grad()
def test_a_cache_that_grows_needs_no_new_graphs(counts):
    before, after = network(), network(4)

    def step(x, cache):
        cache = torch.cat([cache, before(x)])
        return after(cache.mean(0, keepdim=True)), cache

    fast, cache = compiled(step), random(2, 4)
    for _ in range(30):
        x = random(1, 16)
        expected = step(x, cache)
        assert_close(result := fast(x, cache), expected)
        cache = result[1]
    assert counts["captures"] <= 6 and counts["graphs"] >= 2 * 25


@pytest.mark.slow
def test_generate_with_its_default_cache(counts):
    import transformers as hf

    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = hf.LlamaConfig(**sizes, num_attention_heads=4, initializer_range=0.5)
    model = hf.LlamaForCausalLM(config).to(DEVICE).eval()
    fast = graphtap.compile(model, backend="cuda")
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    for length in (3, 5, 4, 9):
        counts.clear()
        ids = torch.randint(3, 99, (1, length)).to(DEVICE)
        assert_close(fast.generate(ids, **options), model.generate(ids, **options))
    assert counts["graphs"] >= 3 * 11


@torch.no_grad()
def test_sizes_that_come_again_get_a_bounded_number_of_graphs(counts):
    model = network()
    fast = compiled(model, dynamic={"input": ["rows", None]})
    for rows in [*range(2, 20)] * 3:
        x = random(rows, 16)
        assert_close(fast(x), model(x))
    assert counts["captures"] == graphs.MOST_CAPTURES
    assert "other sizes and numbers get none" in str(graphtap.explain(fast))


@torch.no_grad()
def test_an_op_that_waits_runs_between_graphs_and_explain_says_so(counts):
    before, after = network(), network(4)

    def program(x):
        return after(torch.linalg.inv(before(x) + torch.eye(4, device=DEVICE)))

    fast = compiled(program)
    for _ in range(5):
        assert_close(fast(x := random(4, 16)), program(x))
    assert counts["graphs"] == 2 * 3
    assert "linalg_inv_ex.default waits for the device" in str(graphtap.explain(fast))


@on_the_mock
@torch.no_grad()
@pytest.mark.parametrize(
    ("error", "says"), [(RuntimeError, "failed"), (torch.OutOfMemoryError, "ran out of memory")]
)
def test_a_capture_that_fails_loses_nothing(error, says, monkeypatch, counts):
    def fail(self, like):
        raise error("as a test")

    monkeypatch.setattr(mock_cuda.Capture, "allocate", fail)
    monkeypatch.setattr(graphs.pool_for(DRIVER), "is_closed", False)  # for it to be restored
    model, calls = network(), torch.zeros((), device=DEVICE)
    fast = compiled(lambda x: model(x) * calls.add_(1).clamp(max=1))
    for _ in range(6):
        assert_close(fast(x := random(3, 16)), model(x))
    assert calls.item() == 6 and (counts["captures"], counts["graphs"]) == (1, 0)
    assert says in str(graphtap.explain(fast))


@on_the_mock
def test_nvrtc_compiles_every_kernel_that_has_run():
    pytest.importorskip("cuda.bindings")
    assert DRIVER.sources
    for source in DRIVER.sources:
        assert driver.compile_for(source, (9, 0)).startswith(b"\x7fELF")
