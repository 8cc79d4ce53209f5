"""State that only torch's C++ reads, and that every trace therefore guards."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from graphtap import _C
from graphtap.frames import probe
from graphtap.graph import Node
from graphtap.graph.signatures import short_name
from graphtap.monitor.world import World

_Getter = tuple[Callable[..., Any], tuple[Any, ...]]

# A program is run as it is while any of these is on: each has to see, or changes, what every op does.
_INTERFERENCE: dict[str, _Getter] = {
    "a torch function mode, such as a default device,": (torch._C._len_torch_function_stack, ()),
    "a torch dispatch mode": (torch._C._len_torch_dispatch_stack, ()),
    "a torch.func transform": (torch._C._are_functorch_transforms_active, ()),
    "torch.jit.trace": (torch._C._is_tracing, ()),
    "a saved-tensor hook": (torch._C._autograd._top_saved_tensors_default_hooks, (True,)),
    "anomaly detection": (torch.is_anomaly_enabled, ()),
}
_SETTINGS: dict[str, _Getter] = {
    "torch.is_grad_enabled()": (torch.is_grad_enabled, ()),
    "torch.is_inference_mode_enabled()": (torch.is_inference_mode_enabled, ()),
    "autocast": (torch._C._is_any_autocast_enabled, ()),
    "torch.get_default_dtype()": (torch.get_default_dtype, ()),
    "torch.are_deterministic_algorithms_enabled()": (torch._C._get_deterministic_algorithms, ()),
    "torch.backends.mkldnn.enabled": (torch._C._get_mkldnn_enabled, ()),
    "torch.backends.cuda.flash_sdp_enabled()": (torch._C._get_flash_sdp_enabled, ()),
    "torch.backends.cuda.math_sdp_enabled()": (torch._C._get_math_sdp_enabled, ()),
    "torch function overrides": (torch._C._is_torch_function_enabled, ()),
}
_DEVICE_SETTINGS: dict[str, _Getter] = {
    "torch.backends.cudnn.enabled": (torch._C._get_cudnn_enabled, ()),
    "torch.backends.cuda.mem_efficient_sdp_enabled()": (torch._C._get_mem_efficient_sdp_enabled, ()),
    "torch.backends.cuda.cudnn_sdp_enabled()": (torch._C._get_cudnn_sdp_enabled, ()),
}
_AUTOCAST: dict[str, _Getter] = {
    "torch.is_autocast_cache_enabled()": (torch.is_autocast_cache_enabled, ()),
    **{
        f"torch.{getter.__name__}({device!r})": (getter, (device,))
        for device in ("cpu", "cuda", "mps", "xpu")
        for getter in (torch.is_autocast_enabled, torch.get_autocast_dtype)
    },
}


class Switches:
    """The flags that a program has switched for the time being, as `sdpa_kernel` does."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._flags: dict[Any, tuple[bool, bool]] = {}  # by the setter: what it was at the start, and what it is

    def set(self, setter: Callable[[bool], None], getter: Callable[[], bool], new: bool) -> None:
        first = self._flags.pop(setter, (getter(),))[0]
        if new != first:
            self._flags[setter] = first, new

    def apply_to(self, node: Node) -> None:
        if not (self._flags and self._world.strict):
            return
        if "irreversible" in node.marks or node.phase == "backward":
            self._world.refuse(f"{node.name} runs while a setting is switched", "Switch it outside.")
        if node.kind == "op" and re.search("attention|transformer", short_name(node.target)):
            node.target = functools.partial(_switched, dict(self._flags), node.target)


def _switched(flags: dict[Any, tuple[bool, bool]], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        for setter, (_, new) in flags.items():
            setter(new)
        return function(*args, **kwargs)
    finally:
        for setter, (first, _) in flags.items():
            setter(first)


def interference() -> str | None:
    """What is on that rules replay out, if anything."""
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    return next((name for name, (getter, args) in _INTERFERENCE.items() if getter(*args)), None)


def obstacle() -> str | None:
    """Why a call cannot be recorded now, if it cannot."""
    return f"{name} is on, and has to see every call" if (name := interference()) else probe.obstacle()


def guard_settings(world: World) -> None:
    """Called before our own modes are on."""
    world.guard(_C.item, (vars(forward_ad), "_current_level"), -1, "forward-mode differentiation", vars(forward_ad))
    for name, (getter, args) in _INTERFERENCE.items():
        world.guard(getter, args, getter(*args), name)
    _guard(world, _SETTINGS)
    if torch._C._is_any_autocast_enabled():
        guard_autocast(world)


def ignore_stance(world: World) -> None:
    """While we record, torch.compile is told to stand aside. What it reads of that is ours, not the user's."""
    if (module := sys.modules.get("torch._dynamo.eval_frame")) and hasattr(
        module, "_stance"
    ):  # it may be half imported
        world.pin(vars(module), "globals()")
        world.old[id(vars(module))].known.add("_stance")
        world.pin(module._stance, "the stance of torch.compile")


def guard_autocast(world: World) -> None:
    if world.first_time("autocast"):
        _guard(world, _AUTOCAST)


def guard_devices(world: World) -> None:
    if world.first_time("devices"):
        _guard(world, _DEVICE_SETTINGS)


def _guard(world: World, getters: dict[str, _Getter]) -> None:
    before = {name: getter(*args) for name, (getter, args) in getters.items()}
    for name, (getter, args) in getters.items():
        world.guard(getter, args, before[name], name)

    def verify() -> None:
        for name, (getter, args) in getters.items():
            if getter(*args) != before[name]:
                world.refuse(f"the program leaves {name} changed", "Switch it with a `with` block.")

    world.at_end.append(verify)
