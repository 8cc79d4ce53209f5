"""The lowerings of ATen's ops. Importing a module enters its own in the table."""

from . import (  # noqa: F401
    accumulation,
    attention,
    convolution,
    indexing,
    losses,
    matmul,
    moments,
    norms,
    pieces,
    pointwise,
    pooling,
    reductions,
    views,
)
