"""Which files to download for a PEFT adapter."""

from pathlib import Path

from weightsmith.checkpoints.adapters import ADAPTER_CONFIG, adapter_names, not_an_adapter
from weightsmith.engine.sources.downloads import ChosenFiles


class AdapterLayout:
    name = "adapter"

    def choose(self, folder: Path, names: list[str]) -> list[str]:
        if chosen := adapter_names(names):
            return chosen
        raise not_an_adapter(folder)

    def companions(self, file: Path) -> list[str]:
        """A plain web server lists no folder, so there the URL is that of the weights."""
        return [ADAPTER_CONFIG]

    def verify(self, path: Path) -> None:
        ChosenFiles(self.name, adapter_names).verify(path)
