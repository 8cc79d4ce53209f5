"""The compiler's IR: sizes, values, expressions for one element, and operations on buffers."""
