"""The base classes of formats whose file takes the model's place.

They handle the key `dynamic`, and the toolchain: the Python in which a format's tools run.
"""

from __future__ import annotations

import dataclasses
import json
import shlex
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from msgspec.structs import replace

from weightsmith.checks.plan import CheckPlan
from weightsmith.errors import CheckError, WeightsmithError, listing, suggestion
from weightsmith.formats.base import Details, Format, Layout, OptionsT, Uses
from weightsmith.formats.runtime.kind_files import (
    as_the_kind_exports,
    is_cast_on_loading,
    kind_files,
    require_texts,
    with_folder_ending,
)
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.base import doc
from weightsmith.schema.dims import SizeRange, limits_by_dim, with_operands
from weightsmith.schema.job import Job
from weightsmith.schema.model import ModelSpec
from weightsmith.storage.libraries import library_version
from weightsmith.toolchains.toolchain import Toolchain

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.formats.runtime.export import Exportable
    from weightsmith.models.graph import Graph
    from weightsmith.models.inputs import Tensors
    from weightsmith.models.runner import Runner

# The key `dynamic`: all of the named dimensions, none, or those that are listed.
Dynamic = bool | tuple[str, ...]
# A loaded file. It takes the input tensors by name and in order. It returns the outputs in order, or one
# of them bare, as tensors or arrays.
Loaded = Callable[["Tensors"], Any]

_REWRITE = "Compute that with other operators, or leave it out of the graph with `call` or `outputs`."
_OTHER_WAYS = "Try another version of the toolchain, or export only a part of the model with `call`."


class RuntimeOptions(ArtifactOptions, frozen=True, kw_only=True):
    """The keys that all runtimes have."""

    dynamic: Annotated[
        bool | tuple[str, ...] | None, doc("The named dimensions that take any size. Default: all.")
    ] = None


class GraphFormat(Format[OptionsT]):
    """A format whose file takes the model's place. A subclass gives `write` and `load`.

    The cases, the sizes and the comparison come from here. Most formats extend `RuntimeFormat`.
    """

    options_type: ClassVar[type[ArtifactOptions]] = RuntimeOptions
    # Which of dynamic, dtype, keep_dtype and on_overflow it applies. The others are refused.
    # Without `dynamic`, every axis has the example's size.
    honours: ClassVar[frozenset[str]] = frozenset()
    # The values that `dtype` may have, if not all.
    dtypes: ClassVar[tuple[str, ...]] = ()

    # For `export` and `load`: its `progress`, `warn`, `root` and `parent`.
    materials: Materials
    # For `load`: what `export` returned, with the graph's `inputs` and `outputs`.
    details: Details

    @abstractmethod
    def load(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        """Open the file with the consumer's own runtime."""

    def may_run_in_float16(self) -> bool:
        """Whether its consumer rounds each result to float16, where `load` on a CPU may not."""
        return False

    def load_rounded(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        """As `load`, but each result is rounded. A format that `may_run_in_float16` gives this too."""
        raise NotImplementedError

    def keeps_noise(self, operator: str) -> bool:
        """Whether the file keeps this random operator, and draws from torch's generator when checked.

        A model whose outputs depend on any other random operator is refused before the export.
        """
        return False

    def keeps_control_flow(self) -> bool:
        """Whether the file holds the model's branches and loops, which tracing would freeze."""
        return False

    def workarounds(self) -> dict[str, dict[str, Any]]:
        """Changes to its options that may get around a fault in its tools, by the words for each."""
        found: dict[str, dict[str, Any]] = {}
        if self.options.dtype not in (None, "float32"):
            found["without `dtype`"] = {"dtype": None, "keep_dtype": ()}
        if self.dynamic_dims():
            found["with `dynamic: false`"] = {"dynamic": False}
        return found

    def advice(self) -> str:
        ways = " or ".join(self.workarounds())
        if not ways:
            return ""
        return f"Try the artifact {ways}."

    @property
    def tools(self) -> Toolchain:
        """The toolchain that `export` and `load` are given."""
        return toolchain_of(self.job)

    @property
    def is_half(self) -> bool:
        """Whether `dtype` is float16."""
        return self.options.dtype == "float16"

    def dynamic_key(self) -> Dynamic:
        """The value of `dynamic` that is in force."""
        if "dynamic" not in self.honours:
            return False
        dynamic: Dynamic | None = getattr(self.options, "dynamic", None)
        if dynamic is None:
            return True
        return dynamic

    def dynamic_dims(self) -> list[str]:
        """The named dimensions that the file takes at any size."""
        return dynamic_dims(self.dynamic_key(), self.job.spec)

    def size_ranges(self) -> dict[str, SizeRange]:
        """The dynamic dimensions whose sizes the recipe limits."""
        dynamic = self.dynamic_dims()
        return {dim: sizes for dim, sizes in self.job.spec.size_ranges.items() if dim in dynamic}

    def range_details(self) -> Details:
        """For `write`: the ranges as details for the manifest, if there are any."""
        if ranges := self.size_ranges():
            return {"size_ranges": limits_by_dim(ranges)}
        return {}

    def validate(self) -> None:
        if self.options.dtype is None:
            self.refuse_keys(("keep_dtype", "on_overflow"), "nothing is cast without dtype")

    def layout(self) -> Layout:
        return dataclasses.replace(super().layout(), is_graph=True)

    def uses(self) -> Uses:
        return Uses(model=True, inputs=True)

    def fingerprint(self, materials: Materials) -> dict[str, str]:
        """A file that is converted from another's may use no inputs, and still narrow their ranges."""
        ranges = {dim: sizes for dim, sizes in self.options.dims.items() if isinstance(sizes, SizeRange)}
        if self.uses().inputs or not ranges:
            return {}
        return {"its range of sizes": json.dumps(limits_by_dim(ranges))}

    def exporting(self, materials: Materials) -> AbstractContextManager[Exportable]:
        """For `write`: the model with the artifact's weights, once it is known that it can be exported."""
        from weightsmith.checks.random_ops import refuse_unsupported_draws
        from weightsmith.formats.runtime.export import exportable

        self.materials = materials
        require_toolchain(self)
        refuse_unsupported_draws(materials.model(), self.job.format, self.keeps_noise)
        materials.progress("exporting")
        return exportable(materials, self.dynamic_dims(), self.size_ranges())

    def check_plan(self, materials: Materials, path: Path, details: Details) -> CheckPlan:
        open_unrounded = None
        if self.may_run_in_float16():
            open_unrounded = partial(self._running, self.load, materials, path, details)
        return dataclasses.replace(
            super().check_plan(materials, path, details),
            # An export that has seen no tensor or size become a Python value says so in its details.
            may_freeze=details.get("may_freeze", True),
            keeps_control_flow=self.keeps_control_flow(),
            open_unrounded=open_unrounded,
        )

    def runner(self, materials: Materials, path: Path, details: Details) -> AbstractContextManager[Runner]:
        load = self.load_rounded if self.may_run_in_float16() else self.load
        return self._running(load, materials, path, details)

    def _running(
        self,
        load: Callable[[Path, Toolchain], AbstractContextManager[Loaded]],
        materials: Materials,
        path: Path,
        details: Details,
    ) -> AbstractContextManager[Runner]:
        from weightsmith.formats.runtime.runner import running

        self.materials = materials
        self.details = details
        return running(materials.model(), lambda: load(path, self.tools), self.advice() or _OTHER_WAYS)

    def timed(self, materials: Materials, path: Path, details: Details) -> AbstractContextManager[Loaded]:
        self.materials = materials
        self.details = details
        return self.load(path, self.tools)


class RuntimeFormat(GraphFormat[OptionsT]):
    """A graph format that is written by one export. A subclass gives `export` and `load`."""

    def layout(self) -> Layout:
        return with_folder_ending(super().layout(), self.job)

    @abstractmethod
    def export(self, graph: Graph, path: Path, tools: Toolchain) -> Details | None:
        """Write the graph at `path`. Returns details for the manifest."""

    def cast(self, graph: Graph) -> tuple[Graph, Details]:
        """A copy of the graph under dtype, keep_dtype and on_overflow, and details for the manifest.

        It is for a runtime that computes as torch does. The graph's ports keep their types.
        """
        if self.options.dtype is None:
            return graph, {}
        from weightsmith.formats.runtime.cast import cast_graph

        return cast_graph(graph, self.options, self.materials.threads)

    def write(self, materials: Materials, path: Path) -> Details:
        from weightsmith.formats.runtime.failures import ExportError

        try:
            return self.write_graph(materials, path)
        except ExportError as error:
            remedy = _REWRITE
            if not error.lacks_operator:
                remedy = self._tested_remedy(materials, path.name) or self.last_resort(error.frames)
            raise CheckError(f"{error.cause} {remedy}{error.frames}") from error

    def write_graph(self, materials: Materials, path: Path) -> Details:
        """One export. Raises ExportError if the graph can't be captured or converted."""
        from weightsmith.formats.runtime.failures import explaining, explaining_unsupported_operators

        with self.exporting(materials) as source:
            graph = source.graph()
            with (
                source.model.instance.pinned(),
                source.model.isolated(),
                as_the_kind_exports(self, materials, graph.module.model),
                explaining_unsupported_operators(self.job.format, graph),
                explaining(f"{self.job.format} can't convert the graph", graph),
            ):
                details = self.export(graph, path, self.tools) or {}
        inputs = [port.as_data() for port in graph.inputs]
        outputs = [port.as_data() for port in graph.outputs]
        return {"inputs": inputs, "outputs": outputs} | self.range_details() | details

    def last_resort(self, frames: str) -> str:
        """The remedy if no option helps. `frames` are the lines of the model's code that failed, if any."""
        if frames:
            return "Rewrite the code below, or leave it out of the graph with `call` or `outputs`."
        return f"{_OTHER_WAYS} Other operators for the same arithmetic may convert too."

    def _tested_remedy(self, materials: Materials, file_name: str) -> str:
        """The first of the workarounds with which the export succeeds, as a sentence."""
        for words, changes in self.workarounds().items():
            other = type(self)(replace(self.job, options=self.job.options | changes), self.parent)
            with tempfile.TemporaryDirectory() as folder:
                try:
                    other.write_graph(materials, Path(folder, file_name))
                except WeightsmithError:
                    continue
            remedy = f"The export succeeds {words}."
            if "dynamic" in changes and len(self.dynamic_dims()) > 1:
                remedy += f" Or try a list of only those among {listing(self.dynamic_dims())} that must vary."
            return remedy
        return ""

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.formats.runtime.export import check_pruned_export

        self.check_kind_files(materials, path)
        has_lossy_weights = self.parent is not None and self.parent.holds_weights and self.parent.is_lossy()
        if self.options.prune or has_lossy_weights:
            check_pruned_export(materials, self.dynamic_dims(), lambda: self.runner(materials, path, details))
        return {}

    def check_kind_files(self, materials: Materials, path: Path) -> None:
        """Raise CheckError unless the folder or archive has the metadata that the recipe's kind gives it."""
        if files := self.kind_files(materials):
            require_texts(files, path, self.kind_files_prefix(path))

    def kind_files(self, materials: Materials) -> dict[str, str]:
        """The texts that the kind's library reads in this artifact, by their names."""
        return kind_files(self, materials)

    def kind_files_prefix(self, path: Path) -> str:
        """What stands before their names in the folder or archive."""
        return ""

    @property
    def is_cast_on_loading(self) -> bool:
        """Whether the kind's library casts the weights of a module that it opens."""
        return is_cast_on_loading(self.job)

    def summary(self, details: Details) -> str:
        from weightsmith.transforms.cast import describe_cast

        if "cast" not in details:
            return ""
        return describe_cast(details["cast"])


def port_names(ports: Sequence[Details]) -> list[str]:
    """The names of the `inputs` or `outputs` in an artifact's details."""
    return [port["name"] for port in ports]


def dynamic_dims(dynamic: Dynamic, spec: ModelSpec) -> list[str]:
    """The named dimensions that `dynamic` selects. An expression and its operands are dynamic together."""
    if dynamic is True:
        return spec.named_dims
    if dynamic is False:
        return []
    selected = set(with_operands(dynamic, spec.dims))
    return [dim for dim in spec.named_dims if selected.intersection(with_operands([dim], spec.dims))]


def refuse_unknown_dims(dynamic: Dynamic, spec: ModelSpec) -> None:
    """Raise WeightsmithError if `dynamic` lists a name that no input's shape has."""
    known = [dim for graph in spec.by_graph().values() for dim in graph.named_dims]
    if isinstance(dynamic, bool) or not known:
        return
    for dim in dynamic:
        if dim not in known:
            raise WeightsmithError(f"dynamic: no input's shape has the name '{dim}'.{suggestion(dim, known)}")


def refuse_unsupported_keys(format_: GraphFormat[Any]) -> None:
    """Refuse a `dynamic` or a `dtype` that the format's class doesn't declare."""
    name = format_.job.format
    if "dynamic" not in format_.honours:
        format_.refuse_keys(("dynamic",), f"every size is fixed in a file of format {name}")
    refuse_unknown_dims(format_.dynamic_key(), format_.job.spec)
    if format_.dtypes and format_.options.dtype not in (None, *format_.dtypes):
        raise WeightsmithError(f"dtype: format {name} takes {' or '.join(format_.dtypes)}")


def toolchain_of(job: Job) -> Toolchain:
    """The Python that `project.toolchains` names for the job's format, or else this one."""
    if job.toolchain is None:
        return Toolchain(None, f"the {job.format} toolchain")
    return Toolchain(job.toolchain.path, f"project.toolchains.{job.format} ({job.toolchain.path})")


def require_toolchain(format_: Format[Any]) -> None:
    """Raise WeightsmithError unless the toolchain has what the format requires, in the planned versions."""
    job = format_.job
    if job.toolchain is None:
        missing = [name for name in format_.requires if not library_version(name)]
        if missing:
            raise WeightsmithError(
                f"format {job.format} needs {listing(missing)}. Run: {install_command(missing)}\n"
                f"  Or name a Python that has it in the setting project.toolchains.{job.format}."
            )
        return

    tools = toolchain_of(job)
    planned = job.toolchain.versions
    installed = tools.versions([*planned, *format_.requires])
    missing = [name for name in format_.requires if not installed[name]]
    if missing:
        command = install_command(missing, job.toolchain.path)
        raise WeightsmithError(f"{tools.title} lacks {listing(missing)}. Run: {command}")
    # A cluster's worker has its own installation at that path.
    for name, version in planned.items():
        if installed[name] != version:
            raise WeightsmithError(
                f"{tools.title} has {name} {installed[name]} where the job runs, "
                f"and had {version} where the build began"
            )


def install_command(packages: Sequence[str], python: str | None = None) -> str:
    """The shell command that installs the packages, into `python` if that is given."""
    pip = [python, "-m", "pip"] if python else ["pip"]
    return shlex.join([*pip, "install", *packages])
