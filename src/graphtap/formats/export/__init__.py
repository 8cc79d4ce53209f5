"""Graphs to files that other runtimes run: through `torch.export`, and verified before they are kept."""

from graphtap.formats.export.hooks import register_export
from graphtap.formats.export.report import ExportError, ExportReport

__all__ = ["ExportError", "ExportReport", "register_export"]
