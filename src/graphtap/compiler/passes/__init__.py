"""Transformations and analyses of the IR. They know a device only by its `Target`."""
