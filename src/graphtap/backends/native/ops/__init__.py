"""The lowerings of ATen's ops. Importing a module enters its own in the table."""

from . import attention, convolution, indexing, losses, matmul, norms, pieces, pointwise, pooling, reductions, views  # noqa: F401
