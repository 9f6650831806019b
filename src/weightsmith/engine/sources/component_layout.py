"""Which files to download for a checkpoint that may have variants or components."""

from pathlib import Path

from weightsmith.checkpoints.components import INDEX, component_entries, lists_components
from weightsmith.checkpoints.folders import variant_entry
from weightsmith.engine.sources.layouts import CheckpointLayout


class ComponentLayout(CheckpointLayout):
    def __init__(self, variant: str | None = None) -> None:
        self.name = f"variant {variant}" if variant else ""
        self._variant = variant
        self._names: list[str] = []

    def choose(self, folder: Path, names: list[str]) -> list[str]:
        if lists_components(names):
            # Only the index tells which subfolders belong to the model.
            self._names = names
            return [INDEX]
        if self._variant:
            return [variant_entry(folder, [name for name in names if "/" not in name], self._variant)]
        return super().choose(folder, names)

    def companions(self, file: Path) -> list[str]:
        if file.name == INDEX:
            return list(component_entries(file.parent, self._variant, self._names_in).values())
        return super().companions(file)

    def _names_in(self, subfolder: str) -> list[str]:
        return [name.partition("/")[2] for name in self._names if name.rpartition("/")[0] == subfolder]
