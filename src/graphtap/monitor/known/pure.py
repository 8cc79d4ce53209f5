"""The row for builtins that only compute with their arguments."""

from __future__ import annotations

import builtins
import itertools
import operator
import os
import re
import sys

import numpy as np
import torch

from graphtap.monitor.context import Call, Context
from graphtap.monitor.known.table import DICTS, SEQUENCES, VIEWS, row, without_effects


@row(
    of=builtins, named="ascii ord chr bin hex oct all any range complex bytes frozenset set divmod"
)
@row(of=operator, named="index not_ truth contains concat countOf indexOf invert inv pos")
@row(of=(int, float, complex, str, bytes, range, frozenset, slice, np.dtype, re.Pattern, re.Match))
@row(of=(torch.dtype, torch.device, operator.itemgetter, *VIEWS))
@row(of=(tuple, torch.Size, *SEQUENCES), named="index count __contains__")
@row(of=(object, tuple, list, *DICTS), named="__eq__ __ne__ __hash__ __repr__ __str__ __format__")
@row(
    of=set,
    named="copy union intersection difference symmetric_difference issubset issuperset isdisjoint",
)
@row(
    torch.device,
    torch.finfo,
    torch.iinfo,
    torch.promote_types,
    torch.can_cast,
    sys.intern,
    os.fspath,
    np.dtype,
    operator.attrgetter,
)
@row(operator.itemgetter, itertools.count, torch._C._has_storage)
@row(of=(itertools.chain, *DICTS), named="from_iterable fromkeys")
@row(of=torch._C._nn, named="_parse_to")
@without_effects
def pure(context: Context, call: Call) -> None:
    for argument in call.values:
        context.containers.use(argument)
