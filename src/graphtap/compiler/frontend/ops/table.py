"""Tables from ATen's ops to their lowerings."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from graphtap.compiler.target import OpLowering

Function = TypeVar("Function", bound=Callable[..., object])


class OpTable(dict[object, OpLowering]):
    def lowers(self, *ops: object, free: bool = False) -> Callable[[Function], Function]:
        """Registers `function(b, *args, **kwargs)`, which returns views or raises `Unsupported`.

        It sees tensors as views, and numbers as constants, sizes or objects. Of several results,
        those that nothing uses may be None. It is not asked about empty tensors, or about ops on
        constants, unless it is `free`: adds no operation.
        """

        def register(function: Function) -> Function:
            self.update(dict.fromkeys(ops, OpLowering(function, free)))
            return function

        return register


GENERIC = OpTable()
lowers = GENERIC.lowers
