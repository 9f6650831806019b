"""A graph as a file, which is how it gets to a toolchain: that Python doesn't have the model's code."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from weightsmith.formats.runtime.capture import exported, traced
from weightsmith.models.graph import Graph


@contextmanager
def trace_file(graph: Graph) -> Iterator[Path]:
    """For `torch.jit.load`. Its folder is removed with whatever a tool has put there."""
    with tempfile.TemporaryDirectory() as folder:
        traced(graph).save(path := Path(folder, "graph.pt"))
        yield path


@contextmanager
def program_file(graph: Graph, bounds: Mapping[str, int] | None = None) -> Iterator[Path]:
    """For `torch.export.load`."""
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(exported(graph, bounds), path := Path(folder, "graph.pt2"))
        yield path
