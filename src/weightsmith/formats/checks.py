"""The checks that every artifact gets, around its format's own."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from weightsmith.errors import CheckError
from weightsmith.formats.base import Details, Format
from weightsmith.formats.graphs import is_folder, parts
from weightsmith.formats.materials import Materials
from weightsmith.formats.settling import settle
from weightsmith.units import format_size


def check_artifact(format_: Format[Any], materials: Materials, staging: Path, details: Details) -> Details:
    """Run every check on the staged files, and return the results by name, with any `warnings`."""
    path, check = staging / format_.job.file, format_.options.check
    materials.progress("checking")
    materials.warnings |= details.get("warnings", {})
    is_run = format_.can_run() and not format_.compares_by_itself
    if is_run:
        settle(format_, materials)
    results = {} if is_folder(format_) else dict(format_.check(materials, path, details) or {})
    if check.max_size is not None:
        results["max_size"] = _check_size(staging, check.max_size)
    if format_.job.spec.has_model and is_run:
        results |= _check_graphs(format_, materials, path, details)
    warnings = [{"code": code, "message": text} for code, text in materials.warnings.items()]
    if accepted := [warning["code"] for warning in warnings if warning["code"] in check.accept]:
        results["accepted"] = {"warnings": accepted}
    if open_ := [warning for warning in warnings if warning["code"] not in check.accept]:
        results["warnings"] = open_
    return results


def _check_size(staging: Path, limit: int) -> Details:
    size = sum(file.stat().st_size for file in staging.rglob("*") if file.is_file())
    if size > limit:
        raise CheckError(f"it takes {format_size(size)} ({size} bytes), over check.max_size ({limit} bytes)")
    return {"size": size, "limit": limit}


def _check_graphs(format_: Format[Any], materials: Materials, path: Path, details: Details) -> Details:
    from weightsmith.formats.comparing import compare_outputs, warn_of_the_model

    warn_of_the_model(materials)
    if not format_.job.spec.runnable:
        # Without inputs nothing can be run, but the source must still fit the model.
        return {"fits_model": {"tensors": len(materials.model().module.state_dict())}}
    by_graph: dict[str, Details] = {}
    for index, part in enumerate(parts(format_, materials, path)):
        with part.materials.naming_the_graph():
            own = part.details(details)
            results = dict(part.format.check(part.materials, part.path, own)) if part.format.graph else {}
            by_graph[part.materials.graph] = results | compare_outputs(part, own, is_first=not index)
    if list(by_graph) == [""] or (len(by_graph) == 1 and format_.job.spec.kind):
        return next(iter(by_graph.values()))
    worst = max((results["outputs"] for results in by_graph.values()), key=lambda outputs: outputs["error"])
    return next(iter(by_graph.values())) | {"outputs": worst, "graphs": by_graph}
