import cProfile
import ctypes
import gc
import inspect
import itertools
import os
import pstats
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from specimens import Reverse, assert_same, example
from torch import nn

import graphtap
from graphtap.graph.verifier import verify
from graphtap.recorder import recorder

aten = torch.ops.aten


def one_step(optimizer_class=torch.optim.Adam):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = optimizer_class(model.parameters())
    with graphtap.record() as graph:
        model(example()).pow(2).mean().backward()
        optimizer.step()
    verify(graph)
    return graph


def test_phases_come_in_order():
    phases = [node.phase for node in one_step().find(kind="op")]
    assert phases == sorted(phases, key=["forward", "backward", "optimizer"].index)
    assert len(set(phases)) == 3


def test_a_backward_node_links_to_its_forward_node():
    graph = one_step()
    (tanh,) = graph.find(target=aten.tanh_backward)
    assert (tanh.forward, tanh.module, tanh.source) == (graph["1"], "1", graph["1"].source)
    assert {node.forward.name for node in graph.find(target=aten.mm)} == {"0", "2"}


def test_gradients_and_optimizer_state_name_their_parameters():
    labels = {value.label: value for node in one_step().nodes for value in node.outputs}
    assert {
        f"{i}.{name}.{of}"
        for i in "02"
        for name in ("weight", "bias")
        for of in ("grad", "exp_avg")
    } <= {*labels}
    assert labels["2.weight.grad"].shape == (1, 4)


def test_the_optimizer_writes_each_parameter():
    graph = one_step(torch.optim.SGD)
    written = {value.name for node in graph.find(phase="optimizer") for value in node.writes}
    assert written == {"0.weight", "0.bias", "2.weight", "2.bias"}


def test_hooks_and_checkpoints_run_in_the_backward_phase():
    from torch.utils.checkpoint import checkpoint

    x = example().requires_grad_()
    x.register_hook(torch.tanh)
    with graphtap.record() as graph:
        checkpoint(lambda x: x.erf().erf(), x, use_reentrant=False).sum().backward()
    verify(graph)
    assert [node.phase for node in graph.find(target="tanh")] == ["backward"]
    assert [node.phase for node in graph.find(target="erf")][:3] == [
        "forward",
        "forward",
        "backward",
    ]


def through_ctypes(x):
    y = x.clone()
    ctypes.memset(y.data_ptr(), 0, 4)
    return y


def through_a_thread(x):
    results = []
    thread = threading.Thread(target=lambda: results.append(x * 2))
    thread.start(), thread.join()
    return results[0] + 1


def through_a_pool(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, x).result() + 1


ESCAPES = {
    "numpy": lambda x: torch.from_numpy(x.numpy() * 2) + 1,
    "asarray": lambda x: torch.tensor(np.asarray(x) * 2),
    "ufunc": lambda x: np.sin(x) + 1,
    "dlpack": lambda x: torch.from_dlpack(np.from_dlpack(x) * 2) + 1,
    "capsule": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x * 2)) + 1,
    "ctypes": through_ctypes,
    "thread": through_a_thread,
    "pool": through_a_pool,
}


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize("name", ESCAPES)
def test_memory_that_leaves_our_sight_is_marked_with_its_line(name):
    program = ESCAPES[name]
    graph = graphtap.capture(program, example())
    verify(graph)
    assert_same(graph.result, program(example()))
    first = next(node for node in graph.nodes if "escape" in node.marks)
    assert (
        first.source.file == __file__
        and 0 <= first.source.line - program.__code__.co_firstlineno <= 3
    )
    with pytest.warns(
        graphtap.GraphtapWarning, match=f"left graphtap's sight at .*:{first.source.line}"
    ):
        graph.to_fx()


def test_a_tensor_made_of_tensors_is_no_constant():
    def program(x):
        return torch.tensor([x[0, 0], x[1, 1]]) * x.tolist()[2][2] if x[0, 0] else x

    graph = graphtap.capture(lambda x: torch.tensor([x[0, 0], x[1, 1]]), example())
    assert_same(graph(example(1)), example(1).diagonal()[:2])
    with pytest.raises(graphtap.GraphtapError, match="depended on a value"):
        graphtap.capture(program, example())(example(1))


class Image(torch.Tensor):
    pass


UNSEEN = {
    "subclass": lambda x: (x.as_subclass(Image) + 1).as_subclass(torch.Tensor),
    "parameter": lambda x: nn.Parameter(x) + nn.Parameter(x * 2),
    "vmap": torch.vmap(lambda row: row.sin().sum()),
    "grad": torch.func.grad(lambda x: x.sin().sum()),
    "jacobian": torch.func.jacfwd(lambda x: x.exp().sum(0)),
    "cond": lambda x: torch.cond(x[0, 0] > 1, lambda x: x.sin(), lambda x: x.cos(), (x,)),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_a_wrapper_that_torch_makes_unseen_is_no_constant(name):
    program = UNSEEN[name]
    graph = graphtap.capture(program, example())
    verify(graph)
    assert_same([graph(example(1)), graph.to_fx()(example(1))], [program(example(1))] * 2)


def test_a_constant_beside_an_input_in_memory_stays_a_constant():
    x, weight = torch.stack([example(0), example(1)])
    assert_same(graphtap.capture(lambda x: x * weight, x)(example(2)), example(2) * weight)


def test_a_failing_program_keeps_its_exception_and_its_graph():
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(4, 4))
    with pytest.raises(RuntimeError) as eager:
        model(example())
    with pytest.raises(RuntimeError) as recorded, graphtap.record() as graph:
        model(example())
    verify(graph)
    assert (str(recorded.value), recorded.value.__context__) == (str(eager.value), None)
    assert [(node.module, "failed" in node.marks) for node in graph.find(kind="op")][-2:] == [
        ("0", False),
        ("1", True),
    ]
    assert "linear.py" in "".join(traceback.format_tb(recorded.tb))


def test_a_failure_that_the_program_catches_is_not_run_again():
    def program(x):
        try:
            return x @ x
        except RuntimeError:
            return x @ x.T

    assert_same(graphtap.capture(program, example())(example(1)), program(example(1)))


def test_past_the_limit_the_program_goes_on(monkeypatch):
    assert recorder.MAX_NODES >= 1_000_000
    monkeypatch.setattr(recorder, "MAX_NODES", 50)
    x = torch.zeros(())
    with (
        pytest.warns(graphtap.GraphtapWarning, match="limit of 50 nodes") as caught,
        graphtap.record() as graph,
    ):
        for _ in range(200):
            x = x + 1
    assert (x, len(graph.nodes), graph.complete, len(caught)) == (200, 50, False, 1)
    for run in (graph, graph.to_fx):
        with pytest.raises(graphtap.GraphtapError, match="stopped"):
            run()


def test_activations_die_when_they_would_in_eager():
    with graphtap.record():
        y = example().sin()
        dead = weakref.ref(y)
        y = y.cos()
        assert dead() is None


def test_device_moves_and_synchronisation_are_nodes():
    with graphtap.record() as graph:
        y = example().to("meta")
        torch.cpu.synchronize()
        with torch.cpu.stream(torch.cpu.Stream()):
            y + 1
        torch.cpu.current_stream().wait_stream(torch.cpu.Stream())
    assert graph["to"].result.device.type == "meta"
    assert {"synchronize", "wait_stream"} <= {node.name for node in graph.nodes}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda():
    model, side = nn.Linear(4, 4).cuda(), torch.cuda.Stream()
    with graphtap.record() as graph:
        x = example().cuda()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            model(x).sum().backward()
        torch.cuda.synchronize()
    assert {"cuda", "wait_stream", "set_stream", "synchronize"} <= {
        node.name for node in graph.nodes
    }
    assert graph.find(phase="backward", target=aten.mm)


def test_the_users_profilers_and_tracer_go_on_working():
    def program(x):
        return x.sin()

    lines = []

    def tracer(frame, event, _):
        lines.extend([event] * (frame.f_code is program.__code__))
        return tracer

    before = sys.gettrace()
    with cProfile.Profile() as profile, torch.profiler.profile() as ops:
        sys.settrace(tracer)
        try:
            graph = graphtap.capture(program, example())
        finally:
            sys.settrace(before)
    assert "program" in pstats.Stats(profile).get_stats_profile().func_profiles
    assert "aten::sin" in {event.name for event in ops.events()}
    assert (lines, [node.name for node in graph.find(kind="op")]) == (
        ["call", "line", "return"],
        ["sin"],
    )


def test_torch_compile_is_seen_through_and_left_working():
    graphs = []
    fast = torch.compile(
        lambda x: x.sin() + 1, backend=lambda module, _: graphs.append(module) or module
    )
    for compiled_before in (0, 1):
        assert len(graphs) == compiled_before
        assert [node.name for node in graphtap.capture(fast, example()).find(kind="op")] == [
            "sin",
            "add",
        ]
        assert_same(fast(example()), example().sin() + 1)
    assert len(graphs) == 1


def test_the_programs_own_modes_stay_in_force():
    with graphtap.record() as graph, torch.device("meta"):
        x = torch.ones(2)
    assert x.is_meta and graph["ones"].result.device.type == "meta"
    assert not torch.ones(2).is_meta


def interrupter(moment):
    """A profiler that raises at one of the places in graphtap where CPython could
    deliver a signal.
    """
    moments, package = itertools.count(), os.path.dirname(graphtap.__file__)

    def profiler(frame, event, _):
        is_ours = (
            frame.f_code.co_filename.startswith(package)
            and not frame.f_code.co_flags & inspect.CO_GENERATOR
        )
        if is_ours and event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    return profiler


@pytest.mark.filterwarnings("error")
def test_ctrl_c_at_any_moment_leaves_nothing_behind(monkeypatch):
    # Once another test has imported an extension, each of these recordings would search the heap
    # for its functions.
    monkeypatch.setattr("graphtap.recorder.extensions._extension_functions", list)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), example()
    for moment in range(0, 100_000, 3):
        model.zero_grad()
        try:
            with graphtap.record() as graph:
                sys.setprofile(interrupter(moment))
                Reverse.apply(model(x), 1.0).sum().backward()
                sys.setprofile(None)
            break
        except KeyboardInterrupt:
            pass
        assert (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()) == (
            0,
            0,
        )
        assert torch.is_grad_enabled() and not graphtap._C.is_watching()
        assert not torch._C._is_torch_function_all_disabled()
        verify(graph)
        assert str(graph)
    assert moment > 500 and graph.complete and graph.find(phase="backward")


def test_the_collector_is_left_as_it_was_found():
    before = gc.get_threshold(), list(gc.callbacks)
    with graphtap.record():
        graphtap.capture(torch.sin, torch.ones(2))
        assert gc.get_threshold()[0] > before[0][0]
    assert (gc.get_threshold(), gc.callbacks) == before
