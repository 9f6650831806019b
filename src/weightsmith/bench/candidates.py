"""The candidates of a search: ranking them, and writing one as overrides or as lines of a recipe."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from weightsmith.bench.messages import Candidate
from weightsmith.formats.search_space import Goal, Trial
from weightsmith.recipes.plain_data import merged, nested
from weightsmith.schema.job import Job
from weightsmith.text import format_size

# Text that YAML and the overrides' grammar both read as it stands.
_NEEDS_NO_QUOTES = re.compile(
    r"(?!(?:null|true|false|yes|no|on|off|inf|nan)$)[a-z_][\w.]*", re.IGNORECASE | re.ASCII
)


def rank(measured: Candidate | Trial, goal: Goal) -> tuple[float, float]:
    """A sort key that puts the best first. The goal decides, and the other figure breaks a tie."""
    size = measured.size or math.inf
    time = measured.median_ms or math.inf
    if goal == "size":
        return size, time
    return time, size


def within_size(candidate: Candidate, limit: int | None) -> Candidate:
    """The candidate, marked as failed if it is over `check.max_size`.

    That limit is applied apart from the other checks, since a less lossy step doesn't help to meet it.
    """
    if limit is None or not candidate.passes or (candidate.size or 0) <= limit:
        return candidate
    return replace(candidate, passes=False, reason=f"it is over check.max_size ({format_size(limit)})")


def best_of(candidates: Sequence[Candidate], goal: Goal) -> Candidate | None:
    """The best of the candidates that pass, if any does."""
    passing = [candidate for candidate in candidates if candidate.passes]
    return min(passing, key=lambda candidate: rank(candidate, goal), default=None)


def unbeaten(candidates: Sequence[Candidate], goal: Goal) -> list[Candidate]:
    """The Pareto front, best first: those for which no other is smaller or faster, and at least as exact."""

    def beats(other: Candidate, candidate: Candidate) -> bool:
        if rank(other, goal) >= rank(candidate, goal):
            return False
        if other.passes != candidate.passes:
            # Passing counts as more exact than failing, whatever the errors are.
            return other.passes
        return (other.error or 0) <= (candidate.error or 0)

    measured = [candidate for candidate in candidates if candidate.error is not None]
    front = [candidate for candidate in measured if not any(beats(other, candidate) for other in measured)]
    return sorted(front, key=lambda candidate: rank(candidate, goal))


def changes(options: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """What must be set in `options` to get `wanted`. A mapping is set key by key, since overrides merge."""
    changed: dict[str, Any] = {}
    for key, value in wanted.items():
        present = options.get(key)
        if value and isinstance(value, dict):
            for inner_key, inner_value in changes(present or {}, value).items():
                changed[f"{key}.{inner_key}"] = inner_value
        elif json.dumps(value) != json.dumps(present):
            changed[key] = value
    return changed


def overrides(job: Job, candidate: Candidate) -> list[str]:
    """The overrides that turn the job's artifact into the candidate."""
    prefix = f"{job.recipe}.artifacts.{job.name}"
    texts = []
    for key, value in candidate.changes.items():
        if value == {}:
            # Merging an empty mapping would change nothing, so the key is removed.
            texts.append(f"~{prefix}.{key}=null")
        else:
            texts.append(f"{prefix}.{key}={_inline_yaml(value, ',')}")
    return texts


def recipe_lines(candidate: Candidate) -> Iterator[str]:
    """The candidate's keys as lines of YAML, to paste under the artifact."""
    data: dict[str, Any] = {}
    for key, value in candidate.changes.items():
        data = merged(data, nested(key.split("."), value))
    for key, value in data.items():
        if value and isinstance(value, dict):
            yield f"{key}:"
            for inner_key, inner_value in value.items():
                yield f"  {inner_key}: {_inline_yaml(inner_value, ', ')}"
        else:
            yield f"{key}: {_inline_yaml(value, ', ')}"


def _inline_yaml(value: Any, comma: str) -> str:
    if isinstance(value, list):
        return "[" + comma.join(_inline_yaml(item, comma) for item in value) + "]"
    if isinstance(value, str) and _NEEDS_NO_QUOTES.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=False)
