"""What a script was seen to do. Every event has a time, which only says what came first."""

import ast
import inspect
import itertools
import linecache
import os
import sys
import time
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from weightsmith.record.snapshots import Snapshot
from weightsmith.tracking.hooks.origins import is_user_code

# How many values of a random array are kept to know it again.
DRAW_HEAD = 64
_ARRAY_SUFFIXES = (".npy", ".npz", ".pkl", ".pickle", ".bin", ".weights", ".mat", ".h5", ".msgpack", ".onnx")


@dataclass(frozen=True)
class Site:
    """A place in the user's code from which a call was made, with the variables that it had then."""

    code: CodeType
    offset: int
    line: int
    variables: dict[str, Any]
    module_variables: dict[str, Any]
    # Where the function that holds this place was called from.
    caller: "Site | None"

    @classmethod
    def of(cls, frame: FrameType | None) -> "Site | None":
        """The innermost place in the user's code, from `frame` outward."""
        while frame and not is_user_code(frame.f_code.co_filename):
            frame = frame.f_back
        if frame is None:
            return None
        variables = dict(frame.f_locals)
        return cls(
            frame.f_code, frame.f_lasti, frame.f_lineno, variables, frame.f_globals, cls.of(frame.f_back)
        )

    @cached_property
    def node(self) -> ast.Call | None:
        """The call as it stands in the source."""
        position = next(itertools.islice(self.code.co_positions(), self.offset // 2, None), None)
        for node in ast.walk(syntax_tree(self.code.co_filename)):
            # A method's call starts at its name if that is on a line of its own, so only the end is certain.
            if (
                isinstance(node, ast.Call)
                and position
                and (node.end_lineno, node.end_col_offset) == position[1::2]
            ):
                return node
        return None

    def __str__(self) -> str:
        return f"{os.path.basename(self.code.co_filename)}:{self.line}"


@cache
def syntax_tree(filename: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(filename)))


@dataclass(eq=False)
class Call:
    """A call that made a module or an optimizer, or was given a module."""

    code: CodeType
    # The variables of the Python module that defines the function.
    namespace: dict[str, Any]
    # By parameter, as they were when the call began.
    arguments: dict[str, Any]
    is_from_user: bool
    start: int
    end: int = sys.maxsize
    site: Site | None = None
    # What it returned; for a constructor, the new object.
    result: Any = None
    # Of the modules among its arguments, by id. `after` has the result too.
    before: dict[int, Snapshot] = field(default_factory=dict)
    after: dict[int, Snapshot] = field(default_factory=dict)
    # Whether it ran or exported a model, which may fill caches but is no step of a recipe.
    is_use: bool = False

    @property
    def is_constructor(self) -> bool:
        return self.code.co_name == "__init__"

    @property
    def name(self) -> str:
        if self.is_constructor:
            return type(self.result).__name__
        return self.code.co_name

    def __str__(self) -> str:
        if self.site is None:
            return f"{self.name}()"
        return f"{self.name}() at {self.site}"


@dataclass(eq=False)
class Run:
    """A call of a model on tensors. The arguments and the result are copies."""

    module: torch.nn.Module
    # Empty for `forward`.
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    time: int
    site: Site | None
    # Only the first few runs of a method have one.
    state: Snapshot | None
    result: Any = None


@dataclass(eq=False)
class Export:
    """A call of one of torch's exporters, on the inputs of `run`."""

    format: str
    # None if what was exported is neither a module nor a method of one.
    run: Run | None
    site: Site | None
    # The exporter's other arguments, by name.
    options: dict[str, Any]
    # What the exporter returned, and what was made of that in turn.
    products: list[Any] = field(default_factory=list)
    file: Path | None = None
    written_at: int = 0
    # Whether it was only a step towards another export.
    is_intermediate: bool = False


@dataclass(eq=False)
class Save:
    """A call of `torch.save` or `save_file`."""

    format: str
    # None if it wrote to memory.
    file: Path | None
    time: int
    site: Site | None


@dataclass(eq=False)
class Pickled:
    """A whole module that `torch.load` returned, by itself or under a key."""

    file: Path
    key: Any
    time: int
    state: Snapshot


@dataclass
class Recording:
    calls: list[Call] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    exports: list[Export] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    pickled: list[Pickled] = field(default_factory=list)
    # Each with the times at which it was read.
    checkpoints: dict[Path, list[int]] = field(default_factory=dict)
    read_files: dict[Path, list[int]] = field(default_factory=dict)
    # Each with the time at which it was last written.
    written_files: dict[Path, int] = field(default_factory=dict)
    # The size and the first values of each array of random numbers that was drawn outside a model.
    draws: list[tuple[int, list[float]]] = field(default_factory=list)
    has_simplified: bool = False
    started_at: float = field(default_factory=time.time)
    _clock: "itertools.count[int]" = field(default_factory=itertools.count)

    def now(self) -> int:
        return next(self._clock)

    def export_of(self, product: Any) -> Export | None:
        """The export that gave this traced module or exported program."""
        made = (each for each in reversed(self.exports) if any(product is one for one in each.products))
        return next(made, None)

    def checkpoints_loaded_in(self, call: Call) -> list[Path]:
        return _read_in(call, self.checkpoints)

    def data_read_in(self, call: Call) -> list[Path]:
        """The checkpoints that the call loaded, and the user's other files that may hold weights."""
        files = [file for file in _read_in(call, self.read_files) if is_user_code(str(file))]
        others = [file for file in files if file.suffix in _ARRAY_SUFFIXES]
        return self.checkpoints_loaded_in(call) or others


def _read_in(call: Call, reads: dict[Path, list[int]]) -> list[Path]:
    return [file for file, times in reads.items() if any(call.start < time < call.end for time in times)]


def parameter_names(code: CodeType) -> tuple[tuple[str, ...], str | None, str | None]:
    """A function's named parameters, and the names of its `*args` and `**kwargs`."""
    names, star, double_star = inspect.getargs(code)
    return tuple(names), star, double_star
