"""What a format works from. Everything is loaded on first use, and shared with the checks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Details, Format
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.select import select
from weightsmith.transforms.source import LoadedSource

if TYPE_CHECKING:
    import torch

    from weightsmith.models.runner import ModelRunner
    from weightsmith.models.session import ModelSession


@dataclass(frozen=True)
class Parent:
    """The published artifact that `from` names."""

    path: Path
    details: Details


@dataclass
class Materials:
    format: Format[Any]
    # The folder that the recipe's paths are relative to.
    root: Path
    open_source: Callable[[], LoadedSource]
    open_session: Callable[[], ModelSession]
    parent: Parent | None = None
    # Threads to stream tensors with. The bytes never depend on it.
    threads: int | None = None
    # Tells the terminal what is being done: `progress("exporting")`.
    progress: Callable[[str], None] = lambda stage: None
    # The checkpoint's file or folder, unopened, for a format that uses it as a file.
    source_file: Callable[[], Path] = Path
    # Where other programs' output goes, if not to our own stderr.
    log: Path | None = None
    _selected: Weights | None = field(default=None, init=False)
    _pruned: Weights | None = field(default=None, init=False)
    _driver: ModelRunner | None = field(default=None, init=False)

    def source(self) -> LoadedSource:
        """The recipe's checkpoint, and its weights after renaming and masks."""
        if self.format.job.spec.source == "model":
            raise WeightsmithError("this needs a checkpoint, and the recipe has `source: model`")
        return self.open_source()

    def origin(self) -> Weights:
        """The weights that this artifact starts from: its parent's, or else the source's."""
        if self.parent and self.format.parent:
            return self.format.parent.read(self.parent.path)
        if self.format.job.spec.source == "model":
            return self.open_session().weights()
        return self.source().weights

    def selected(self) -> Weights:
        """The weights after keep and drop."""
        if self._selected is None:
            self._selected = select(self.origin(), self.format.options.keep, self.format.options.drop)
        return self._selected

    def weights(self) -> Weights:
        """The weights after keep, drop and prune. Casting is left to the format."""
        if self._pruned is None:
            self._pruned = self.selected()
            if self.format.options.prune:
                from weightsmith.transforms.prune import prune

                self.progress("pruning")
                self._pruned = prune(self._pruned, self.format.options.prune, self.threads)
        return self._pruned

    def model(self) -> ModelRunner:
        """The source model, in eval mode, with this artifact's inputs and dims."""
        if self._driver is None:
            from weightsmith.models.runner import ModelRunner

            self._driver = ModelRunner(self.open_session(), self.format.job.spec, self.root)
        return self._driver

    @contextmanager
    def module(self) -> Iterator[torch.nn.Module]:
        """The model holding `weights()` for the length of the block. Dropped floating tensors are NaN."""
        options, model = self.format.options, self.model()
        if self.parent or options.keep or options.drop or options.prune:
            with model.holding(self.weights()):
                yield model.module
        else:
            yield model.module
