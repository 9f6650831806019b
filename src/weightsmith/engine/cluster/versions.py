"""Comparing what is installed on a Dask worker with this machine, as far as it can change a job's result."""

from collections.abc import Mapping

from weightsmith.engine.project.own_code import digest_own_code
from weightsmith.engine.project.plan import MODEL_LIBRARIES, Plan
from weightsmith.storage.libraries import canonical, installed_versions, library_version

# Versions by name: `python`, each distribution, and `_OUR_CODE` for a digest of Weightsmith itself.
Versions = dict[str, str | None]

_OUR_CODE = "weightsmith code"
_OUR_CODE_AT_START = digest_own_code()


def current_versions() -> Versions:
    """What is installed here, read afresh: a Dask worker may outlive an upgrade that its jobs would use."""
    installed_versions.cache_clear()
    library_version.cache_clear()
    # A variant counts as its base name too, so NAME-gpu is also listed as NAME.
    base_names = [name.partition("-")[0] for name in installed_versions()]
    versions = {name: library_version(name) for name in ("python", *installed_versions(), *base_names)}
    # Code that has changed since this process started gets no digest: nobody knows which version runs.
    if digest_own_code() == _OUR_CODE_AT_START:
        versions[_OUR_CODE] = _OUR_CODE_AT_START
    return versions


def libraries_of(plan: Plan) -> list[str]:
    """The libraries that a job uses in the worker's own Python."""
    tools = plan.build_tools | plan.check_tools
    names = [key.removeprefix("library:") for key in tools if key.startswith("library:")]
    toolchain = plan.job.toolchain
    if not toolchain:
        return names
    # Leave out the toolchain's libraries: the job checks those when it runs.
    return [name for name in names if name not in toolchain.versions or name in MODEL_LIBRARIES]


def version_mismatch(
    theirs: Mapping[str, str | None], ours: Mapping[str, str | None], libraries: list[str]
) -> str:
    """Why a worker is refused for a job that uses these libraries; empty if it isn't."""
    names = dict.fromkeys(map(canonical, ("python", "weightsmith", "distributed", *libraries)))
    mismatches = [
        describe_mismatch(name, theirs.get(name), ours.get(name))
        for name in names
        if theirs.get(name) != ours.get(name)
    ]
    has_our_code = _OUR_CODE in ours and theirs.get(_OUR_CODE) == ours[_OUR_CODE]
    if not mismatches and not has_our_code:
        return "its Weightsmith has other code than this machine's, or was changed after the worker started"
    return "; ".join(mismatches)


def describe_mismatch(name: str, theirs: str | None, ours: str | None) -> str:
    """A clause that gives a library's version on the worker and here."""
    on_worker = f"{name} {theirs}" if theirs else f"no {name}"
    return f"it has {on_worker}, and this machine has {ours or 'none'}"
