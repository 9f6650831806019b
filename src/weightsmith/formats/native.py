"""`format: native`: what the loader of the recipe's kind opens."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.checks.plan import CheckPlan
from weightsmith.errors import CheckError, NeedsModelError, WeightsmithError
from weightsmith.formats.base import Details, Layout, Uses
from weightsmith.formats.weights_format import WeightsFormat
from weightsmith.models.kinds.base import ModelKind, Opened
from weightsmith.models.kinds.registry import kind_names, kind_of
from weightsmith.schema.artifact import ArtifactOptions

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.models.runner import ModelRunner, Runner
    from weightsmith.tensors.weights import Weights


class NativeFormat(WeightsFormat[ArtifactOptions]):
    """Weights in a library's own layout. The kind writes and reads them."""

    needs_kind = True
    is_renamable = True

    @cached_property
    def kind(self) -> ModelKind[Any]:
        """The recipe's kind without its files, for planning. `materials.kind()` also has the files."""
        return kind_of(self.job.spec)

    def layout(self) -> Layout:
        default_file = self.job.name + (self.kind.native_suffix or "")
        return dataclasses.replace(super().layout(), default_file=default_file)

    def validate(self) -> None:
        super().validate()
        if self.job.spec.kind is None:
            raise NeedsModelError(f"format native needs the recipe to have `kind`: {', '.join(kind_names())}")
        if self.kind.native_suffix is None:
            raise WeightsmithError(f"kind {self.job.spec.kind_name} has no native format")

    def uses(self) -> Uses:
        return Uses(model=self.kind.native_needs_library, kind=True)

    def copied_entries(self) -> Collection[str]:
        return self.kind.copied_entries()

    def weights_to_write(self, materials: Materials) -> Weights:
        return materials.kind().native_weights(materials.weights())

    def write_weights(self, weights: Weights, materials: Materials, path: Path) -> Details:
        if self.kind.native_needs_library:
            self.kind.require_libraries()
        materials.kind().write_native(weights, path, materials.threads)
        return {"kind": self.job.spec.kind_name}

    def read(self, path: Path) -> Weights:
        return self.kind.read_native(path)

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        results = super().check(materials, path, details)
        if not self.options.check.run:
            return results
        if not self.job.spec.runnable:
            self._reopen(path, materials.kind().reopen)
        return results | {"reopened": {"kind": self.job.spec.kind_name}}

    def check_plan(self, materials: Materials, path: Path, details: Details) -> CheckPlan:
        plan = super().check_plan(materials, path, details)
        if not (self.kind.loads_stored_dtype and plan.half_dtype):
            return plan
        open_model = partial(self._model, materials, path, materials.kind().reopen_as_stored)
        return dataclasses.replace(plan, open_in_half=open_model)

    def runner(self, materials: Materials, path: Path, details: Details) -> AbstractContextManager[Runner]:
        return self._model(materials, path, materials.kind().reopen)

    @contextmanager
    def _model(
        self, materials: Materials, path: Path, reopen: Callable[[Path], Opened]
    ) -> Iterator[ModelRunner]:
        with materials.session().with_loader(lambda: self._reopen(path, reopen)) as instance:
            yield materials.model().with_instance(instance)

    def _reopen(self, path: Path, reopen: Callable[[Path], Opened]) -> Opened:
        """Load the artifact with the kind's library, as its consumer would."""
        try:
            return reopen(path)
        except (WeightsmithError, MemoryError):
            raise
        except Exception as error:
            name = self.job.spec.kind_name
            raise CheckError(f"{name} can't open it: {type(error).__name__}: {str(error)[:600]}") from error
