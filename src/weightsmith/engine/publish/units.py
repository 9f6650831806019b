"""An artifact's units: its main file or folder, and whatever stands beside it. Each is moved in one step."""

from collections.abc import Collection

from weightsmith.schema.job import Job


def units_of(job: Job, names: Collection[str]) -> list[str]:
    depth = job.file.count("/") + 1
    return sorted({"/".join(name.split("/")[:depth]) for name in names})


def in_units(name: str, units: Collection[str]) -> bool:
    return any(overlap(name, unit) for unit in units)


def overlap(first: str, second: str) -> bool:
    return first == second or first.startswith(f"{second}/") or second.startswith(f"{first}/")
