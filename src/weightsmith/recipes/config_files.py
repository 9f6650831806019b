"""The search path of a composition: the project's folders, then the built-in presets."""

import copy
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from weightsmith.errors import WeightsmithError
from weightsmith.recipes.catalog import YAML_SUFFIXES
from weightsmith.recipes.reads import Reads, Surroundings
from weightsmith.recipes.yaml_files import YamlFile, read_yaml
from weightsmith.schema.job import EnvText

BUILT_IN = (Path(__file__).parent / "presets").as_posix()

_read_once = cache(read_yaml)


class ConfigFiles:
    """Finds configs by Hydra's names (`artifacts/half`), and notes each look in `reads`."""

    def __init__(self, surroundings: Surroundings, reads: Reads, folders: Sequence[str]) -> None:
        self.surroundings = surroundings
        self.reads = reads
        self.folders = folders
        # The texts from environment variables that resolving has given so far.
        self.env_texts: list[EnvText] = []
        self._folders = (*folders, BUILT_IN)

    def load(self, config: str) -> YamlFile | None:
        """The caller may change the data."""
        for suffix in YAML_SUFFIXES:
            config = config.removesuffix(suffix)
        for folder in self._folders:
            paths = [f"{folder}/{config}{suffix}" for suffix in YAML_SUFFIXES]
            found = [path for path in paths if self.surroundings.observe(f"file:{path}", self.reads)]
            if len(found) > 1:
                raise WeightsmithError(f"{found[0]} and {found[1]} have the same name. Remove one.")
            if found:
                name = f"the built-in {config}" if folder == BUILT_IN else found[0]
                file = _read_once(self.surroundings.content(found[0]) or b"", name)
                return YamlFile(name, _named(config, copy.deepcopy(file.data)), file.package)
        return None

    def is_group(self, group: str) -> bool:
        return any(
            self.surroundings.observe(f"folder:{folder}/{group}", self.reads) for folder in self._folders
        )

    def options(self, group: str) -> list[str]:
        """The names in a group, for messages."""
        folders = (self.surroundings.root / folder / group for folder in self._folders)
        return sorted(
            {file.stem for folder in folders for file in folder.glob("*") if file.suffix in YAML_SUFFIXES}
        )


def _named(config: str, data: dict[str, object]) -> dict[str, object]:
    """A preset that holds an artifact's keys without its name is named after its file."""
    if config.startswith("artifacts/") and isinstance(data.get("format"), str):
        return {config.rpartition("/")[2]: data}
    return data
