"""Checking an artifact through the loader of the recipe's kind, such as `from_pretrained`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from weightsmith.checks.plan import CheckPlan
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.kinds.base import Opened

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.models.runner import ModelRunner

# A kind's `reopen` or `reopen_as_stored`.
Reopen = Callable[[Path], Opened]


def as_its_loader_runs_it(plan: CheckPlan, materials: Materials, path: Path) -> CheckPlan:
    """The plan, with the model run in the dtype that the loader gives it."""
    kind = materials.kind()
    if dtype := kind.dtype_if_quantized(path):
        half_dtype = None if dtype == "float32" else dtype
        plan = dataclasses.replace(plan, is_lossy=True, copies_source=False, half_dtype=half_dtype)
    if not (kind.loads_stored_dtype and plan.half_dtype):
        return plan
    open_model = partial(reopened_model, materials, path, kind.reopen_as_stored)
    return dataclasses.replace(plan, open_in_half=open_model)


@contextmanager
def reopened_model(materials: Materials, path: Path, reopen: Reopen) -> Iterator[ModelRunner]:
    """The artifact's model, for the length of the block."""
    with materials.session().with_loader(lambda: _reopened(materials, path, reopen)) as instance:
        yield materials.model().with_instance(instance)


def require_opens(materials: Materials, path: Path) -> None:
    """For a model that can't be run: raise CheckError unless the kind's library loads the artifact."""
    with materials.session().loading():
        _reopened(materials, path, materials.kind().reopen)


def _reopened(materials: Materials, path: Path, reopen: Reopen) -> Opened:
    """Load the artifact with the kind's library, as its consumer would."""
    try:
        return reopen(path)
    except (WeightsmithError, MemoryError):
        raise
    except Exception as error:
        name = materials.job.spec.kind_name
        raise CheckError(f"{name} can't open it: {type(error).__name__}: {str(error)[:600]}") from error
