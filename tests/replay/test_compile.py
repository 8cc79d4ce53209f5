"""What `compile` returns, and what it tells its user."""

import copy
import gc
import inspect
import os
import pickle
import subprocess
import sys
import threading
import uuid
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import graphtap


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.drop, self.scale = nn.Linear(4, 4), nn.Dropout(0.5), 0.5

    def forward(self, x, shift=0.0):
        return self.drop(self.body(x)).tanh() * self.scale + shift

    def twice(self, x):
        return self(self(x))


@graphtap.compile(backend="reference")
def decorated(x, by=2):
    """Scales."""
    return x * by


def reference(program, **options):
    return graphtap.compile(program, backend="reference", **options)


def warmed(fast, *args):
    for _ in range(2):
        fast(*args)
    assert graphtap.explain(fast).hits
    return fast


def test_import_is_light():
    script = (
        "import sys, torch; a = set(sys.modules); import graphtap; print(*set(sys.modules) - a)"
    )
    added = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "graphtap" in added
    assert not [
        name
        for name in added
        if name.startswith(("torch._dynamo", "sympy", "rich", "onnx", "transformers"))
    ]


def test_a_compiled_module_is_still_the_module():
    model = Net()
    fast = reference(model)
    assert isinstance(fast, Net) and repr(fast) == repr(model)
    assert list(fast.state_dict()) == list(model.state_dict()) and fast.body is model.body
    assert fast.eval() is fast and not model.training
    fast.scale = 2.0
    assert model.scale == 2.0
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert inspect.signature(fast) == inspect.signature(model)
    x = torch.randn(2, 4, dtype=torch.float64)
    assert_close(warmed(fast.to(torch.float64), x)(x), model(x))


def test_methods_of_a_compiled_module_replay_the_calls_inside():
    fast, x = reference(model := Net().eval()), torch.randn(2, 4)
    with torch.no_grad():
        assert_close(fast.twice(x), model.twice(x))
    assert graphtap.explain(fast).hits == 1


def test_a_compiled_function_keeps_its_name_and_signature():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Scales.")
    assert str(inspect.signature(decorated)) == "(x, by=2)"


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast))]
)
def test_copies_are_compiled_and_apart(duplicate):
    x = torch.randn(2, 4)
    fast = warmed(reference(nn.Linear(4, 2)), x)
    twin = warmed(duplicate(fast), x)
    assert_close(twin(x), fast(x))
    assert twin.weight is not fast.weight


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_traced_module_and_an_fx_module_can_be_compiled():
    model, x = Net().eval(), torch.randn(2, 4)
    assert_close(warmed(reference(torch.fx.symbolic_trace(model)), x)(x), model(x))
    scripted = reference(torch.jit.trace(model, x))
    assert_close([scripted(x) for _ in range(3)], [model(x)] * 3)
    # Importing torch.testing._internal, as other tests do, puts Python around every scripted call.
    is_patched = inspect.isfunction(torch._C.ScriptMethod.__call__)
    assert graphtap.explain(scripted).hits == 2 or is_patched


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "natve"}, "no backend 'natve'"),
        ({"level": "layer"}, "no level 'layer'"),
        ({"dynamic": "yes"}, "dynamic='yes' is not understood"),
        ({"dynamic": {"z": ["batch"]}}, "names 'z', but the arguments are x"),
    ],
)
def test_bad_options_are_named(arguments, message):
    with pytest.raises(graphtap.GraphtapError, match=message):
        graphtap.compile(lambda x: x + 1, **arguments)(torch.ones(2))


def test_a_class_is_not_a_program():
    with pytest.raises(TypeError, match="not the class Net"):
        graphtap.compile(Net)


def test_explain_gives_the_guard_its_line_and_advice():
    model, x = Net().eval(), torch.randn(2, 4)
    fast = warmed(reference(model), x)
    model.scale = 0.7
    fast(x)
    text = str(graphtap.explain(fast))
    assert "Net: 1 of 3 calls replayed, 2 traces" in text
    assert "self.scale: 0.5 -> 0.7" in text and "It is an input from now on" in text
    assert f"{__file__}:{Net.forward.__code__.co_firstlineno + 1}" in text


def stamped(x):
    return x + 0 * os.getppid()


def test_explain_shows_only_the_first_changes_of_one_guard():
    fast = graphtap.compile(lambda x, name: x * len(name))
    for name in "abcdefg":
        fast(torch.ones(2), name)
    text = str(graphtap.explain(fast))
    assert text.count(" -> ") == 3 and "and 3 more changes like these" in text


def test_explain_says_where_a_pinned_number_came_from_and_when_recording_has_stopped():
    fast = reference(lambda x: x + len(range(x.size(0) + 1)))
    for rows in range(2, 16):
        fast(torch.ones(rows))
    text = str(graphtap.explain(fast))
    assert (
        "a value computed from x.size(0) is no longer 4" in text
        and "Too many recordings had no hit" in text
    )


def test_explain_names_the_library_function_that_the_program_called():
    fast = reference(lambda x: x + len(uuid.uuid4().hex))
    for _ in range(2):
        fast(torch.ones(2, requires_grad=True))
    assert (
        "inside uuid4(), " in (text := str(graphtap.explain(fast))) and "graphtap.pure" not in text
    )


def test_a_pure_function_is_given_a_size_as_a_size():
    kind = graphtap.pure(lambda x, shape: x * isinstance(shape, torch.Size))
    fast = reference(lambda x: kind(x, x.shape))
    assert (
        all(fast(torch.ones(rows)).sum() == rows for rows in (2, 3, 4, 4))
        and graphtap.explain(fast).hits == 1
    )


def test_what_cannot_be_replayed_is_explained_or_raised():
    line = f"{__file__}:{stamped.__code__.co_firstlineno + 1}"
    fast = reference(stamped)
    assert_close(fast(torch.ones(2)), torch.ones(2))
    assert "calls posix.getppid" in str(graphtap.explain(fast)) and line in str(
        graphtap.explain(fast)
    )
    with pytest.raises(
        graphtap.NotReplayableError, match=f"{line}: the program calls posix.getppid"
    ):
        reference(stamped, fullgraph=True)(torch.ones(2))


def test_frames_inside_an_unreplayable_program_are_replayed():
    model, entered = Net().eval(), []

    def program(x):
        os.getppid()
        return model(x)

    fast, x = reference(program), torch.randn(2, 4)
    for _ in range(6):
        fast(x)
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code.co_name))
    try:
        result = fast(x)
    finally:
        sys.setprofile(None)
    assert_close(result, model(x))
    assert "program" in entered and "forward" not in entered
    assert "Replayed inside it:\n" in str(graphtap.explain(fast))


def test_inner_frames_that_keep_hitting_are_always_replayed():
    model, x = Net().eval(), torch.randn(2, 4)
    fast = reference(lambda x: os.getppid() and model(x))
    for _ in range(100):
        fast(x)
    assert max(each.replayer.statistics.hits for each in fast._graphtap.inner.frames.values()) > 90


def test_pure_functions_become_constants_or_calls():
    calls = []
    width = graphtap.pure(lambda text: calls.append(text) or [len(text) + int(0 * os.getppid())])
    doubled = graphtap.pure(lambda x: torch.from_numpy(x.numpy() * 2))
    fast = reference(lambda x, text: doubled(x + 1) * width(text)[0], fullgraph=True)
    for text in ("ab", "ab", "ab", "abc"):
        x = torch.randn(3)
        assert_close(fast(x, text), (x + 1) * 2 * len(text))
    assert calls == ["ab", "abc"] and graphtap.explain(fast).hits == 2


def test_eager_functions_always_run():
    calls = []
    note = graphtap.eager(lambda: calls.append(sys._getframe().f_code.co_name))
    fast = reference(lambda x: (note(), x + 1)[1])
    for _ in range(5):
        fast(torch.ones(2))
    assert len(calls) == 5 and "is marked graphtap.eager" in str(graphtap.explain(fast))


def test_replay_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("GRAPHTAP_DISABLE", "1")
    fast = graphtap.compile(lambda x: x + 1)
    assert_close([fast(torch.ones(2)) for _ in range(3)], [torch.full((2,), 2.0)] * 3)
    assert graphtap.explain(fast).hits == 0 and "GRAPHTAP_DISABLE" in str(graphtap.explain(fast))


def sine_is_cosine(module, examples):
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.cos.default
    module.recompile()
    return module


def test_verification_names_the_first_wrong_node(monkeypatch):
    monkeypatch.setenv("GRAPHTAP_VERIFY", "1")
    fast, x = (
        graphtap.compile(lambda x: (x + 1).sin().exp(), backend=sine_is_cosine),
        torch.randn(3),
    )
    fast(x)
    with pytest.warns(graphtap.GraphtapWarning, match="differs from eager at 'sin'"):
        assert_close(fast(x), (x + 1).sin().exp())


def test_a_failing_backend_costs_a_warning():
    fast, x = graphtap.compile(lambda x: x.sin(), backend=lambda *_: 1 / 0), torch.randn(3)
    fast(x)
    with pytest.warns(graphtap.GraphtapWarning, match="ZeroDivisionError"):
        assert_close(fast(x), x.sin())


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_nothing_of_a_call_is_kept_and_dropping_frees_the_model(backend):
    model = Net().eval().requires_grad_(False)
    fast, alive = graphtap.compile(model, backend=backend, freeze=True), []
    gc.disable()
    try:
        for _ in range(3):
            x = torch.randn(2, 4)
            alive += [weakref.ref(x), weakref.ref(fast(x))]
        del x
        # The compiler leaves cycles behind.
        assert [reference() for reference in alive[:2] + alive[4:]] == [None] * 4
    finally:
        gc.enable()
    gc.collect()
    assert graphtap.explain(fast).hits == 2 and [reference() for reference in alive] == [None] * 6
    alive = [weakref.ref(model), weakref.ref(model.body.weight)]
    del model, fast
    gc.collect()
    assert [reference() for reference in alive] == [None] * 2


def test_a_program_that_never_hits_stops_being_recorded():
    fast = reference(lambda x, name: x + len(name))
    for n in range(600):
        assert_close(fast(torch.zeros(1), "a" * n), torch.full((1,), float(n)))
    assert graphtap.explain(fast).traces < 16


def test_traces_are_limited_in_number():
    fast = reference(lambda x, name: x + len(name))
    for n in range(50):
        for _ in range(4):
            fast(torch.zeros(1), "a" * n)
    assert graphtap.explain(fast).traces == 32 and graphtap.explain(fast).hits == 150


def test_threads_share_one_compiled_model_while_another_captures():
    model = Net().eval().requires_grad_(False)
    fast, failures = graphtap.compile(model), []

    def work(run):
        try:
            for _ in range(40):
                x = torch.randn(2, 4)
                assert_close(run(x), model(x))
        except Exception as error:
            failures.append(error)

    runs = [fast] * 8 + [lambda x: graphtap.capture(model, x).result]
    for _ in range(2):  # how many calls of the cold round are replayed is a matter of timing
        threads = [threading.Thread(target=work, args=(run,)) for run in runs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert failures == [] and graphtap.explain(fast).hits > 250


def test_a_tracer_keeps_its_events_while_we_record():
    lines = []

    def tracer(frame, event, _):
        lines.extend([event] * (frame.f_code is Net.forward.__code__))
        return tracer

    before, fast = sys.gettrace(), reference(Net(), fullgraph=True)
    sys.settrace(tracer)
    try:
        fast(torch.ones(1, 4))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert lines == ["call", "line", "return"]


def test_an_interrupt_while_recording_leaves_torch_as_it_was():
    def program(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        reference(program)(torch.ones(1))
    assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0
    assert not graphtap._C.is_watching()


def test_other_devices_replay_through_aten():
    with torch.device("meta"):
        model, x = Net().eval().requires_grad_(False), torch.ones(2, 4)
    model(x)  # some versions of torch import their meta functions now, through pytest's hook
    result = warmed(graphtap.compile(model), x)(x)
    assert result.is_meta and result.shape == (2, 4)


def test_a_question_to_torch_that_raises_is_guarded_like_an_answer():
    def program(x):
        try:
            return x + torch._C._get_fp32_precision_getter("no such backend", "all")
        except RuntimeError:
            return x * 2

    x = torch.ones(2)
    assert torch.equal(warmed(graphtap.compile(program, fullgraph=True), x)(x), x * 2)


@pytest.mark.parametrize("change", ["set", "delete and set", "clear and set", "update"])
def test_a_tensor_that_is_replaced_after_many_hits_is_freed_and_the_new_one_read(change):
    class Scale:
        def apply(self, x):
            return x * self.factor

    scale, x = Scale(), torch.ones(3)
    scale.factor = torch.zeros(3)
    fast = graphtap.compile(scale.apply, backend="reference")
    for turn in range(50):  # enough for the interpreter to specialise the writes
        for _ in range(3):
            assert_close(fast(x), torch.full((3,), float(turn)))
        old, new = weakref.ref(scale.factor), torch.full((3,), turn + 1.0)
        if change == "delete and set":
            del scale.factor
        elif change == "clear and set":
            vars(scale).clear()
        if change == "update":
            vars(scale).update(factor=new)
        else:
            scale.factor = new
        assert turn == 0 or old() is None
    assert graphtap.explain(fast).hits == 149


def test_a_call_made_while_a_replaced_tensor_is_being_freed_reads_the_new_one():
    class State:
        def replace(self, value):
            self.weight = torch.tensor(value)

    state, seen = State(), []
    for index in range(40):  # too many for the class's shared keys
        setattr(state, f"field{index}", index)
    fast = graphtap.compile(lambda: state.weight + 1, backend="reference")
    for turn in range(100):
        state.replace(turn)
        fast()
    weakref.finalize(state.weight, lambda: seen.append(fast().item()))
    state.replace(-5)
    assert seen == [-4] and graphtap.explain(fast).hits == 100


def test_a_recorded_call_frees_intermediate_tensors_as_it_goes():
    layer, made, alive = nn.Tanh(), [], []
    note = graphtap.pure(
        lambda x: (
            made.append(weakref.ref(x)),
            alive.append(sum(ref() is not None for ref in made)),
        )[0]
    )

    def program(x):
        for _ in range(100):
            x = layer(x)
            note(x)
        return x

    fast = graphtap.compile(program, backend="reference", fullgraph=True)
    fast(torch.ones(3))
    assert len(alive) == 100 and max(alive) < 15


def test_callbacks_of_the_garbage_collector_are_no_part_of_the_program():
    def program(x):
        return x + len([[] for _ in range(60_000)])

    fast, phases = graphtap.compile(program, backend="reference", fullgraph=True), []
    gc.callbacks.insert(0, first := lambda phase, _: phases.append((phase, os.getppid())))
    try:
        assert [fast(torch.tensor(n)).item() for n in range(2)] == [60_000, 60_001]
    finally:
        gc.callbacks.remove(first)
    assert phases and graphtap.explain(fast).hits == 1


def test_versions_move_as_in_eager_after_a_refusal():
    def program(tensors):
        os.getppid()
        torch._foreach_add_(tensors, 1)

    ours, eagers = [torch.ones(2)], [torch.ones(2)]
    graphtap.compile(program)(ours), program(eagers)
    assert ours[0]._version == eagers[0]._version == 1
