"""What a kind's library needs of a runtime's files, if it opens those too."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from torch import nn

    from weightsmith.schema.model import ModelSpec


class OpensExports:
    """Mixed into a kind whose library opens the files of runtimes. `format_name` is an artifact's `format`.

    In each `graph`, an axis that the file fixes has its size in place of its name.
    """

    # Whether it casts a TorchScript module's weights on loading, as `module.float()` does.
    casts_modules: ClassVar[bool] = False

    @classmethod
    def export_ending(cls, format_name: str) -> str:
        """The ending of a folder's name by which the library knows this format. Empty if it needs none."""
        return ""

    def exporting(
        self, format_name: str, module: nn.Module, graph: ModelSpec
    ) -> AbstractContextManager[None]:
        """Around a runtime's export of this module, for any changes that this format needs."""
        return nullcontext()

    def export_files(
        self, format_name: str, module: Callable[[], nn.Module], graph: ModelSpec
    ) -> dict[str, str]:
        """Texts that the library reads, by their names in the artifact's folder or archive."""
        return {}

    def output_units(
        self, format_name: str, module: Callable[[], nn.Module], graph: ModelSpec
    ) -> dict[str, list[float]]:
        """For outputs that the library multiplies by a factor for each of their first channels: those.

        Such an output has the axes (batch, channels, positions). The file divides it by the factors.
        """
        return {}
