"""The interface of a kind whose models have components, such as a text encoder, a denoiser and a decoder.

Each component has its own weights and configuration. It is a child of the model's module, its tensors are
named COMPONENT.NAME, and its files are in the subfolder of its name. An artifact writes only the components
that have changed, and its check runs them together.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from weightsmith.models.kinds.base import KindOptionsT, ModelKind, NativeStorage

if TYPE_CHECKING:
    import torch
    from torch import nn

    from weightsmith.models.inputs import Tensors
    from weightsmith.tensors.tensor import Tensor

# In a signature, the graph that runs all the components. A weights file is checked with it alone. An export
# holds the other graphs, and is then checked with it too.
WHOLE = ""
# What runs each of an artifact's graphs, by its name.
GraphRunners = Mapping[str, Callable[["Tensors"], "Tensors"]]


class ComponentKind(ModelKind[KindOptionsT], ABC):
    """A graph belongs to the component that its `call` starts with, as `vae.decode` does to `vae`."""

    has_side_files = True
    native_suffix = ""
    native_keys = frozenset({"shard_size", "variant"})
    loads_stored_dtype = True
    # The files outside the components' subfolders on which their bytes may depend.
    shared_files: ClassVar[tuple[str, ...]] = ()
    # The methods through which a run calls a component.
    entry_methods: ClassVar[tuple[str, ...]] = ("forward",)

    @abstractmethod
    def components(self) -> list[str]:
        """The names of the components that have weights. It imports neither torch nor the library."""

    def component_of(self, call: str | None) -> str | None:
        """The component that a graph with this `call` belongs to, if any."""
        name = (call or "").partition(".")[0]
        return name if name in self.components() else None

    def exported_part(self, module: nn.Module, call: str | None) -> nn.Module:
        import torch

        component = self.component_of(call)
        if component is None:
            return module
        part = torch.nn.ModuleDict({component: module.get_submodule(component)})
        part.training = False
        return part

    @abstractmethod
    def load_component(self, name: str, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> nn.Module:
        """One component, as its library loads it in this type. The tensors have its own names."""

    @abstractmethod
    def run_built_in_samples(self, module: nn.Module) -> None:
        """Run the whole model on inputs that don't depend on the recipe's `samples`."""

    @abstractmethod
    def with_graphs(self, runners: GraphRunners) -> nn.Module:
        """A new model in which these exported graphs, by name, compute in place of their components."""

    @abstractmethod
    def store_component(
        self,
        name: str,
        tensors: Mapping[str, Tensor],
        path: Path,
        threads: int | None,
        storage: NativeStorage,
    ) -> None:
        """Write one component's weights into the native folder at `path`."""

    @abstractmethod
    def store_configuration(
        self, path: Path, components: Collection[str], in_float32: Collection[str]
    ) -> None:
        """Write the native folder's other files. The components `in_float32` would overflow in float16."""

    @abstractmethod
    def check_configuration(
        self, path: Path, components: Collection[str], in_float32: Collection[str]
    ) -> None:
        """Raise CheckError unless the native folder has the files that `store_configuration` writes."""

    def float32_advice(self) -> str:
        """What the consumer has to know about a component that has stayed in float32."""
        return ""
