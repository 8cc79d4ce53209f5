"""Graphs to files that other runtimes run: through `torch.export`, and verified before they are
kept.
"""
