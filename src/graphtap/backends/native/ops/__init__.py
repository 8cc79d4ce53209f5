"""The lowerings of ATen's ops. Importing a module enters its own in the table."""

from . import indexing, losses, norms, pieces, pointwise, reductions, views  # noqa: F401
