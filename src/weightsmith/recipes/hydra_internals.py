"""The only module that uses Hydra's non-public layer: its defaults lists and its grammar for overrides.

`hydra.compose` would read the files itself, with YAML's silent conversions, and would spend most of its
0.15 s on Hydra's own logging and launcher configs. The layer below it can work over our own reader of files,
and keeps no global state. pyproject.toml holds Hydra to 1.3 for this reason.

tests/recipes/test_library_names.py names everything that is used here, and another test compares the result
with `hydra.compose`.
"""

import json
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

from hydra import version
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from weightsmith.errors import WeightsmithError
from weightsmith.recipes.config_files import ConfigFiles, YamlFile
from weightsmith.schema.scalars import as_text

# Real recipes load far fewer files. A cycle reaches one of these limits before it overflows Python's stack.
_MOST_LOADS_OF_ONE_FILE = 100
_MOST_LOADS = 1000
# How many of the latest loads are named as the cycle.
_LOADS_SHOWN = 50


def parse_value(text: str, if_sweep: Any) -> Any:
    """The value of an override by Hydra's grammar, or `if_sweep` where Hydra would see a sweep such as `a,b`.

    Raises HydraException if the grammar refuses the text.
    """
    (override,) = OverridesParser.create().parse_overrides([f"key={text}"])
    if override.is_sweep_override():
        return if_sweep
    return override.value()


def expand_defaults(files: ConfigFiles, config: str, choices: Sequence[str]) -> list[tuple[str, str]]:
    """The path and the package of each config that Hydra would merge, in order. Raises Hydra's own errors."""
    if not version.base_at_least("1.2"):
        version.setbase("1.3")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        overrides = OverridesParser.create().parse_overrides(list(choices)) if choices else []
        result = create_defaults_list(
            _Repository(files), config, overrides, prepend_hydra=False, skip_missing=False
        )
    return [(entry.config_path or "", entry.package or "") for entry in result.defaults]


def as_names(value: Any) -> Any:
    """A defaults list with every value as text. Everything in one is a name, even `50` and `1.10`."""
    if value is None:
        return None
    if isinstance(value, dict):
        return {str(key): as_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_names(item) for item in value]
    return as_text(str(value))


class _Repository(ConfigRepository):
    """Serves our files to Hydra, which gets only the defaults list and the package of each."""

    def __init__(self, files: ConfigFiles) -> None:
        self.sources = []
        self._files = files
        self._loaded: list[str] = []

    def load_config(self, config_path: str) -> ConfigResult | None:
        file = self._files.load(config_path)
        if file is None:
            return None
        self._refuse_cycle(file.name)
        package = file.package
        if package is None and config_path.startswith("profile/"):
            # A profile holds settings from their top level, with or without the header that says so.
            package = "_global_"
        entries = _as_config(json.dumps(_defaults_entries(file)))
        defaults = self._create_defaults_list(config_path, entries)
        return ConfigResult("weightsmith", file.name, _as_config("{}"), {"package": package}, defaults)

    def group_exists(self, config_path: str) -> bool:
        return self._files.is_group(config_path)

    def config_exists(self, config_path: str) -> bool:
        return self._files.load(config_path) is not None

    def get_group_options(self, group_name: str, results_filter: Any = None) -> list[str]:
        return self._files.options(group_name)

    def _refuse_cycle(self, name: str) -> None:
        self._loaded.append(name)
        if self._loaded.count(name) > _MOST_LOADS_OF_ONE_FILE or len(self._loaded) > _MOST_LOADS:
            cycle = ", ".join(dict.fromkeys(self._loaded[-_LOADS_SHOWN:]))
            raise WeightsmithError(f"the defaults lists form a cycle through {cycle}")


def _defaults_entries(file: YamlFile) -> list[Any]:
    """The file's defaults list. A missing `_self_` is put where Hydra would put it, to spare its warning."""
    written = file.data.get("defaults") or []
    if not isinstance(written, list):
        raise WeightsmithError(f"{file.name}: defaults must be a list, each entry after a dash")
    entries: list[Any] = as_names(written)
    if not entries or "_self_" in entries:
        return entries
    overriding = [entry for entry in entries if "override " in str(entry)]
    others = [entry for entry in entries if entry not in overriding]
    return [*others, "_self_", *overriding]


@cache
def _as_config(text: str) -> Any:
    """An OmegaConf config from JSON. Making one is slow and Hydra only reads it, so equal ones are shared."""
    return OmegaConf.create(json.loads(text))
