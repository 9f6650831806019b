"""Candidates of a search: which is best, which are beaten, and how a recipe says one."""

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
from weightsmith.units import format_size

# Text that YAML and the overrides' grammar both read as it stands.
_BARE = re.compile(r"(?!(?:null|true|false|yes|no|on|off|inf|nan)$)[a-z_][\w.]*", re.IGNORECASE | re.ASCII)


def standing(found: Candidate | Trial, goal: Goal) -> tuple[float, float]:
    """The lower, the better."""
    size, time = found.size or math.inf, found.median_ms or math.inf
    return (size, time) if goal == "size" else (time, size)


def within_size(candidate: Candidate, limit: int | None) -> Candidate:
    """`check.max_size` is applied apart from the rest, since a safer step doesn't mend it."""
    if limit is None or not candidate.passes or (candidate.size or 0) <= limit:
        return candidate
    return replace(candidate, passes=False, reason=f"it is over check.max_size ({format_size(limit)})")


def best_of(candidates: Sequence[Candidate], goal: Goal) -> Candidate | None:
    return min(
        (each for each in candidates if each.passes), key=lambda each: standing(each, goal), default=None
    )


def unbeaten(candidates: Sequence[Candidate], goal: Goal) -> list[Candidate]:
    """Those for which no other is better and at least as exact. One that fails can't beat one that passes."""

    def beats(other: Candidate, each: Candidate) -> bool:
        is_as_exact = (other.error or 0) <= (each.error or 0) or (other.passes and not each.passes)
        return standing(other, goal) < standing(each, goal) and is_as_exact and other.passes >= each.passes

    measured = [each for each in candidates if each.error is not None]
    kept = [each for each in measured if not any(beats(other, each) for other in measured)]
    return sorted(kept, key=lambda each: standing(each, goal))


def changes(options: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """What must be set in `options` to get `wanted`. A mapping is set key by key, since overrides merge."""
    found: dict[str, Any] = {}
    for key, value in wanted.items():
        now = options.get(key)
        if value and isinstance(value, dict):
            found |= {f"{key}.{inner}": each for inner, each in changes(now or {}, value).items()}
        elif json.dumps(value) != json.dumps(now):
            found[key] = value
    return found


def overrides(job: Job, candidate: Candidate) -> list[str]:
    prefix = f"{job.recipe}.artifacts.{job.name}"
    return [
        f"~{prefix}.{key}=null" if value == {} else f"{prefix}.{key}={_flow(value, ',')}"
        for key, value in candidate.changes.items()
    ]


def recipe_lines(candidate: Candidate) -> Iterator[str]:
    data: dict[str, Any] = {}
    for key, value in candidate.changes.items():
        data = merged(data, nested(key.split("."), value))
    for key, value in data.items():
        if value and isinstance(value, dict):
            yield f"{key}:"
            yield from (f"  {inner}: {_flow(each, ', ')}" for inner, each in value.items())
        else:
            yield f"{key}: {_flow(value, ', ')}"


def _flow(value: Any, comma: str) -> str:
    if isinstance(value, list):
        return f"[{comma.join(_flow(each, comma) for each in value)}]"
    return (
        value if isinstance(value, str) and _BARE.fullmatch(value) else json.dumps(value, ensure_ascii=False)
    )
