"""One artifact to build, as plain data: the same here, in a worker and on a cluster."""

from typing import Any

import msgspec

from weightsmith.schema.model import ModelSpec

MANIFEST_SUFFIX = ".manifest.json"


class OtherPython(msgspec.Struct, frozen=True):
    """Another Python that holds a format's tools: one entry of `project.toolchains`."""

    path: str
    # The versions of `python` and of its distributions, by canonical name.
    versions: dict[str, str | None]


class EnvText(msgspec.Struct, frozen=True):
    """Text in a recipe that comes from environment variables, which may be secrets."""

    text: str
    # What is recorded in its place: each variable's name and a digest.
    shown: str
    # The part of it that each variable gave.
    values: dict[str, str]


class Job(msgspec.Struct, frozen=True):
    """All that decides one artifact of one recipe, validated. `recipe` and `name` are their names."""

    recipe: str
    name: str
    format: str
    # The main file or folder, relative to artifacts/RECIPE/.
    file: str
    # The format's options, validated and with every default filled in.
    options: dict[str, Any]
    # The recipe's shared keys, with this artifact's inputs and dims merged in.
    spec: ModelSpec
    # The artifact that `from` names.
    parent: "Job | None" = None
    # Where its format's tools are, if not in our own Python.
    toolchain: OtherPython | None = None
    # Other artifacts of the recipe whose files this one includes.
    members: "tuple[Job, ...]" = ()
    env_texts: tuple[EnvText, ...] = ()
    # For the job of one graph in a folder: whether other graphs' outputs are among its inputs.
    is_fed: bool = False

    @property
    def needs(self) -> "tuple[Job, ...]":
        """The artifacts that must be built first."""
        if self.parent:
            return (self.parent, *self.members)
        return self.members

    @property
    def precisions(self) -> frozenset[str]:
        """The dtypes that the weights have been cast to, by this job or by those that it is made from."""
        precisions: frozenset[str] = frozenset()
        if self.parent:
            precisions = self.parent.precisions
        if dtype := self.options.get("dtype"):
            precisions |= {dtype}
        return precisions

    @property
    def half_dtype(self) -> str | None:
        """The dtype of the last cast on the weights' way here, if that has 16 bits."""
        dtype: str | None = self.options.get("dtype")
        if dtype is None and self.parent:
            return self.parent.half_dtype
        return None if dtype == "float32" else dtype

    @property
    def task(self) -> str:
        """The name of the doit task that builds it."""
        return f"{self.recipe}:{self.name}"
