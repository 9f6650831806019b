"""The Python in which a format's tools run, and whether it has them."""

import shlex
from collections.abc import Sequence
from typing import Any

from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.base import Format
from weightsmith.schema.job import Job
from weightsmith.storage.libraries import library_version
from weightsmith.toolchains.toolchain import Toolchain


def toolchain_of(job: Job) -> Toolchain:
    if job.toolchain is None:
        return Toolchain(None, f"the {job.format} toolchain")
    return Toolchain(job.toolchain.path, f"project.toolchains.{job.format} ({job.toolchain.path})")


def require_toolchain(format_: Format[Any]) -> None:
    job = format_.job
    if job.toolchain is None:
        if missing := [name for name in format_.requires if not library_version(name)]:
            raise WeightsmithError(
                f"format {job.format} needs {listing(missing)}. Run: {install_command(missing)}\n"
                f"  Or name a Python that has it in the setting project.toolchains.{job.format}."
            )
        return
    tools, planned = toolchain_of(job), job.toolchain.versions
    found = tools.versions([*planned, *format_.requires])
    if missing := [name for name in format_.requires if not found[name]]:
        command = install_command(missing, job.toolchain.path)
        raise WeightsmithError(f"{tools.title} lacks {listing(missing)}. Run: {command}")
    # A cluster's worker has its own installation at that path.
    for name in (name for name in planned if found[name] != planned[name]):
        raise WeightsmithError(
            f"{tools.title} has {name} {found[name]} where the job runs, "
            f"and had {planned[name]} where the build began"
        )


def install_command(packages: Sequence[str], python: str | None = None) -> str:
    pip = [python, "-m", "pip"] if python else ["pip"]
    return shlex.join([*pip, "install", *packages])
