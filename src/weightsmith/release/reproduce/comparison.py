"""A released artifact against its rebuilt twin: whether they differ, and where."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from weightsmith.engine.project.plan import Plan
from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.registry import format_of, viewer_of
from weightsmith.inspection.diff import diff, render_diff
from weightsmith.release.manifest import File, RecipeInputs
from weightsmith.release.overview import finite
from weightsmith.release.reproduce.rounding import TOLERANCE, rounding_only
from weightsmith.tensors.differences import compare_weights
from weightsmith.tensors.differences_text import comparison_lines

# "equivalent" differs only where nothing is promised: see docs/reference/releases.md.
Likeness = Literal["identical", "equivalent", "differs", "failed"]

# Parts of a manifest that tell of the machine and not of the artifact.
_OF_THE_MACHINE = ("libraries.", "details.computed_with.")
# How far another CPU can move a figure, as a share of the larger one. An error is itself mostly rounding.
_MEASURED = {"error": 0.75, "agreement": 0.05, "source": 0.05, "artifact": 0.05}
_BLOCK = 1 << 20
_MOST_KEYS = 6


@dataclass(frozen=True)
class RebuiltArtifact:
    task: str
    verdict: Likeness
    lines: list[str]


def compare_artifact(plan: Plan, released: Path, rebuilt: Path, same_inputs: bool) -> RebuiltArtifact:
    """The two folders are the recipe's. Rounding explains a difference only if the inputs are the same."""
    old, new = (json.loads((folder / plan.manifest_file).read_bytes()) for folder in (released, rebuilt))
    before, after = ({file["path"] for file in manifest["files"]} for manifest in (old, new))
    offsets = {name: _first_difference(released / name, rebuilt / name) for name in sorted(before & after)}
    changed = {name: offset for name, offset in offsets.items() if offset is not None}
    lines = [
        f"{words}: {listing(sorted(names))}"
        for words, names in (("no longer written", before - after), ("newly written", after - before))
        if names
    ]
    rounding = rounding_only(old, list(changed), released, rebuilt) if changed and same_inputs else None
    if lines or (changed and not rounding):
        return RebuiltArtifact(plan.task, "differs", lines + _where(plan, released, rebuilt, changed))

    # Another version of Weightsmith words its manifests otherwise, and may have other checks.
    is_same_writer = new["libraries"].get("weightsmith") in (old["libraries"].get("weightsmith"), None)
    if not is_same_writer:
        old, new = ({key: manifest[key] for key in ("files", "tensors_digest")} for manifest in (old, new))
    explained = {"files": None} if rounding else {}
    keys = list(_changed_keys(old | explained, new | explained, ""))
    lines = [rounding] if rounding else []
    real = [each for each in keys if not _is_unpromised(*each, same_inputs)]
    lines += ["its files are the same, but its manifest is not"] if real and not rounding else []
    lines += [f"{key}: {_brief(was)} → {_brief(now)}" for key, was, now in (real or keys)[:_MOST_KEYS]]
    if (
        not lines
        and is_same_writer
        and (released / plan.manifest_file).read_bytes() != (rebuilt / plan.manifest_file).read_bytes()
    ):
        return RebuiltArtifact(plan.task, "differs", ["its files are the same, but its manifest is not"])
    return RebuiltArtifact(plan.task, "differs" if real else "equivalent" if lines else "identical", lines)


def changed_inputs(old: RecipeInputs, new: RecipeInputs) -> list[str]:
    """A file that has only moved is no change."""
    kinds = (("source", old.sources, new.sources), ("code", old.code, new.code), ("data", old.data, new.data))
    return [f"{kind} {change}" for kind, before, after in kinds for change in _changed_files(before, after)]


def changed_libraries(old: Mapping[str, str | None], new: Mapping[str, str | None]) -> list[str]:
    names = [name for name in old if old[name] != new.get(name)]
    return [f"library {name} {old[name] or 'absent'} → {new.get(name) or 'absent'}" for name in names]


def _changed_files(old: Sequence[File], new: Sequence[File]) -> Iterator[str]:
    old_paths, new_paths = ({file.path for file in files} for files in (old, new))
    old_digests, new_digests = ({file.sha256 for file in files} for files in (old, new))
    for file in sorted({*old} - {*new}):
        if file.path in new_paths:
            yield f"{file.path} changed"
        elif file.sha256 not in new_digests:
            yield f"{file.path} is missing or unused"
    yield from (f"{f.path} is new" for f in new if f.path not in old_paths and f.sha256 not in old_digests)


def _where(plan: Plan, released: Path, rebuilt: Path, changed: Mapping[str, int]) -> list[str]:
    if not changed:
        return []
    names = sorted(changed, key=viewer_of(plan.job.format).is_derived)
    lines = [listing((f"{name} from byte {changed[name]:,}" for name in names), 3)]
    format_, old, new = format_of(plan.job), released / plan.job.file, rebuilt / plan.job.file
    try:
        if format_.holds_weights:
            found = comparison_lines(compare_weights(format_.read(old), format_.read(new), None))
            return lines + (found or ["the tensors are the same: what differs is stored beside them"])
        text = render_diff(diff(old, new, 0.0 if old.is_dir() else None, unwrap=False))
    except WeightsmithError:
        # A command may write what nothing of ours can read.
        return lines
    return lines + [line for line in text.splitlines() if not line.startswith(("A: ", "B: "))]


def _first_difference(first: Path, second: Path) -> int | None:
    with open(first, "rb") as a, open(second, "rb") as b:
        offset = 0
        while (block := a.read(_BLOCK)) == (other := b.read(_BLOCK)):
            if not block:
                return None
            offset += len(block)
    pairs = enumerate(zip(block, other, strict=False))
    return offset + next((at for at, (x, y) in pairs if x != y), min(len(block), len(other)))


def _changed_keys(old: Any, new: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changed_keys(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield key, old, new


def _is_unpromised(key: str, old: Any, new: Any, same_inputs: bool) -> bool:
    share = _MEASURED.get(key.rpartition(".")[2]) if key.startswith("checks.") else None
    if share and same_inputs and None not in (finite(old), finite(new)):
        return math.isclose(old, new, rel_tol=share, abs_tol=TOLERANCE)
    return key.startswith(_OF_THE_MACHINE)


def _brief(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:39]}…"
