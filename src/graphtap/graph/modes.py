"""The thread's settings that change what a torch call does, and that programs switch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch


class Mode(NamedTuple):
    grad: bool = False
    inference: bool = False
    autocast: tuple[tuple[str, torch.dtype], ...] = ()  # each device type where it is on


_PLAIN = {
    (grad, inference): Mode(grad, inference)
    for grad in (False, True)
    for inference in (False, True)
}


def is_any_autocast_enabled() -> bool:
    """torch's own answer leaves out two types of device."""
    is_on = torch.is_autocast_enabled
    return torch._C._is_any_autocast_enabled() or is_on("mps") or is_on("maia")


def current_mode() -> Mode:
    mode = _PLAIN[torch.is_grad_enabled(), torch.is_inference_mode_enabled()]
    if not is_any_autocast_enabled():
        return mode
    enabled = filter(torch.is_autocast_enabled, torch._C._autocast_supported_devices())
    return mode._replace(
        autocast=tuple((device, torch.get_autocast_dtype(device)) for device in enabled)
    )


@contextmanager
def switched(before: Mode, after: Mode) -> Iterator[None]:
    """Change the settings in which `after` differs from `before`; the others stay the caller's."""
    with ExitStack() as stack:
        if after.inference != before.inference:
            stack.enter_context(torch.inference_mode(after.inference))
        if after.grad != before.grad or after.inference != before.inference:
            stack.enter_context(torch.set_grad_enabled(after.grad))
        old, new = dict(before.autocast), dict(after.autocast)
        for device in old | new:
            if old.get(device) != new.get(device):
                stack.enter_context(torch.autocast(device, new.get(device), enabled=device in new))
        yield
