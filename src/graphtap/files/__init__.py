"""Writing files atomically, and where they go."""
