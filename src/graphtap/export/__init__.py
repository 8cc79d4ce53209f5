"""Exports graphs through `torch.export`, and verifies each file before it is kept."""
