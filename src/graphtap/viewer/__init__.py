"""Pictures of a graph: a page to explore it in, and drawings of one view of it."""
