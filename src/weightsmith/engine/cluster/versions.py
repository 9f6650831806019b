"""What is installed on a machine, as far as it can change a job's result."""

from collections.abc import Mapping
from pathlib import Path

import weightsmith
from weightsmith.engine.project.plan import MODEL_LIBRARIES, Plan
from weightsmith.storage.digests import digest_bytes, digest_json
from weightsmith.storage.libraries import canonical, installed_versions, library_version

# Versions by name: `python`, each distribution, and `_CODE` for a digest of Weightsmith itself.
Installation = dict[str, str | None]

_CODE = "weightsmith code"


def _own_code() -> str:
    files = sorted(Path(weightsmith.__file__).parent.rglob("*.py"), key=Path.as_posix)
    return digest_json([digest_bytes(file.read_bytes().replace(b"\r\n", b"\n")) for file in files])


_CODE_AT_START = _own_code()


def installation() -> Installation:
    """As it is now: a Dask worker may outlive an upgrade, and each job runs in a new process."""
    installed_versions.cache_clear()
    library_version.cache_clear()
    # A variant, such as NAME-gpu, also answers for NAME.
    plain = (name.partition("-")[0] for name in installed_versions())
    versions = {name: library_version(name) for name in ("python", *installed_versions(), *plain)}
    return versions | {_CODE: _CODE_AT_START if _own_code() == _CODE_AT_START else "changed while running"}


def libraries_of(plan: Plan) -> list[str]:
    tools = plan.build_tools | plan.check_tools
    names = [key.removeprefix("library:") for key in tools if key.startswith("library:")]
    # The job itself compares the versions in another Python.
    elsewhere = plan.job.toolchain.versions if plan.job.toolchain else {}
    return [name for name in names if name not in elsewhere or name in MODEL_LIBRARIES]


def difference(theirs: Mapping[str, str | None], ours: Mapping[str, str | None], libraries: list[str]) -> str:
    """Why a worker is refused for a job that uses these libraries; empty if it isn't."""
    names = dict.fromkeys(map(canonical, ("python", "weightsmith", "distributed", *libraries)))
    found = [
        library_difference(name, theirs.get(name), ours.get(name))
        for name in names
        if theirs.get(name) != ours.get(name)
    ]
    if not found and theirs.get(_CODE) != ours[_CODE]:
        return "its Weightsmith has other code than this machine's, or was changed after the worker started"
    return "; ".join(found)


def library_difference(name: str, theirs: str | None, ours: str | None) -> str:
    has = f"{name} {theirs}" if theirs else f"no {name}"
    return f"it has {has}, and this machine has {ours or 'none'}"
