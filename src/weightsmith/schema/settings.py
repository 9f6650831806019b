"""The keys of conf/config.yaml."""

import re
from typing import Annotated, Any, Literal

from weightsmith.schema.base import FilePath, Options, Size, doc


class CacheSettings(Options, frozen=True):
    """`project.cache`: where earlier results are kept."""

    dir: Annotated[FilePath, doc("The local cache of earlier results.")] = ".weightsmith/cache"
    max_size: Annotated[Size, doc("The local cache's limit; 0 turns it off.")] = 20_000_000_000
    remote: Annotated[FilePath | None, doc("A shared cache: a folder or an fsspec URL.")] = None
    push: Annotated[bool, doc("Whether to write to the shared cache.")] = True


class ClusterSettings(Options, frozen=True):
    """`project.cluster`: running jobs on Dask."""

    address: Annotated[str | None, doc("A Dask scheduler that runs the jobs.")] = None
    wait: Annotated[float, doc("Seconds to wait while the cluster has no worker.", ge=0)] = 30


class ProjectSettings(Options, frozen=True):
    """`project`: the settings that hold for every recipe."""

    artifacts_dir: Annotated[FilePath, doc("Where artifacts are published.", min_length=1)] = "artifacts"
    code: Annotated[tuple[FilePath, ...], doc("Import roots for model code.")] = (".",)
    vars: Annotated[dict[str, Any], doc("Values that recipes read as ${project.vars.NAME}.")] = {}  # noqa: RUF012
    strict: Annotated[bool, doc("Whether a warning fails the build.")] = False
    summary: Annotated[
        FilePath | None,
        doc("A file for each run's results: JSON if it ends in .json, else appended Markdown."),
    ] = None
    max_memory: Annotated[
        Size | None,
        doc(
            "What the jobs with a model may take together. A larger model is streamed. Default: what is free."
        ),
    ] = None
    device: Annotated[str, doc("Where checks and bench run the model: cpu, cuda or cuda:N.")] = "cpu"
    toolchains: Annotated[
        dict[str, FilePath | None], doc("For a format, another Python that holds its tools.")
    ] = {}  # noqa: RUF012
    cache: Annotated[CacheSettings, doc("The caches.")] = CacheSettings()
    cluster: Annotated[ClusterSettings, doc("Building elsewhere.")] = ClusterSettings()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", self.device):
            raise ValueError(f"device is '{self.device}', and must be cpu, cuda or cuda:N, such as cuda:1")


class SignSettings(Options, frozen=True):
    """`release.sign`: how a release is signed."""

    key: Annotated[FilePath, doc("A private key in a PEM file.")]


class ReleaseSettings(Options, frozen=True):
    """`release`: what `doit release` assembles, and where."""

    version: Annotated[str | None, doc("The release's name.")] = None
    dir: Annotated[FilePath, doc("Where releases are assembled.", min_length=1)] = "releases"
    include: Annotated[tuple[str, ...], doc("Globs of tasks; by default, those of a plain doit.")] = ()
    card: Annotated[
        FilePath | None, doc("Your own model card, to which the generated sections are added.")
    ] = None
    archive: Annotated[Literal["tar.gz", "zip"] | None, doc("Also pack the release.")] = None
    sign: Annotated[SignSettings | None, doc("Sign the release.")] = None


class Settings(Options, frozen=True):
    """The top level of conf/config.yaml."""

    project: Annotated[ProjectSettings, doc("How the project builds.")] = ProjectSettings()
    release: Annotated[ReleaseSettings, doc("What `doit release` assembles.")] = ReleaseSettings()
