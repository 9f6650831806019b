"""Hydra's defaults lists, over our own reader of files.

`hydra.compose` would read the files itself, with YAML's silent conversions, and would spend most of its
0.15 s on Hydra's own logging and launcher configs. So this calls the layer below it, which keeps no
global state. A test holds the result to `hydra.compose`.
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
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.recipes.config_files import ConfigFiles
from weightsmith.recipes.reads import Reads
from weightsmith.schema.scalars import as_text

# Real recipes load far fewer files. A cycle reaches this limit before it overflows Python's stack.
MOST_LOADS = 200


class _Repository(ConfigRepository):
    def __init__(self, files: ConfigFiles) -> None:
        self.sources = []
        self._files = files
        self._loads: list[str] = []

    def load_config(self, config_path: str) -> ConfigResult | None:
        file = self._files.load(config_path)
        if file is None:
            return None
        self._loads.append(file.name)
        if self._loads.count(file.name) > MOST_LOADS // 2 or len(self._loads) > MOST_LOADS * 5:
            cycle = ", ".join(dict.fromkeys(self._loads[-MOST_LOADS // 4 :]))
            raise WeightsmithError(f"the defaults lists form a cycle through {cycle}")
        entries = file.data.get("defaults") or []
        if not isinstance(entries, list):
            raise WeightsmithError(f"{file.name}: defaults must be a list, each entry after a dash")
        entries = _as_names(entries)
        if entries and "_self_" not in entries:
            # Hydra's default order, without its warning.
            overriding = [entry for entry in entries if "override " in str(entry)]
            entries = [*(entry for entry in entries if entry not in overriding), "_self_", *overriding]
        # A profile holds settings from their top level, with or without the header that says so.
        package = file.package or ("_global_" if config_path.startswith("profile/") else None)
        defaults = self._create_defaults_list(config_path, _as_config(json.dumps(entries)))
        return ConfigResult("weightsmith", file.name, _as_config("{}"), {"package": package}, defaults)

    def group_exists(self, config_path: str) -> bool:
        return self._files.is_group(config_path)

    def config_exists(self, config_path: str) -> bool:
        return self._files.load(config_path) is not None

    def get_group_options(self, group_name: str, results_filter: Any = None) -> list[str]:
        return self._files.options(group_name)


def defaults_order(files: ConfigFiles, config: str, choices: Sequence[str]) -> list[tuple[str, str]]:
    """The configs to merge, in order, each with its package. `choices` are overrides of groups.

    Most recipes of a project have the same defaults, and Hydra is asked only for the first of them.
    """
    asking = ConfigFiles(files.surroundings, Reads(), files.folders)
    primary, orders = asking.load(config), files.surroundings.orders
    assert primary is not None
    group = config.rpartition("/")[0]
    key = json.dumps(
        [files.folders, group, primary.package, _as_names(primary.data.get("defaults")), choices]
    )
    if key not in orders:
        own = set(asking.reads.seen)
        order = _ask_hydra(asking, config, primary.name, choices)
        seen = {name: answer for name, answer in asking.reads.seen.items() if name not in own}
        orders[key] = [(None if path == config else path, package) for path, package in order], seen
    shared, seen = orders[key]
    files.reads.seen |= seen
    return [(config if path is None else path, package) for path, package in shared]


def _ask_hydra(files: ConfigFiles, config: str, name: str, choices: Sequence[str]) -> list[tuple[str, str]]:
    if not version.base_at_least("1.2"):
        version.setbase("1.3")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return _order(files, config, choices)
            except HydraException as error:
                # Choosing from a group that no defaults list names needs no + here.
                unlisted = [choice for choice in choices if f"+{choice}".replace("'", "") in str(error)]
                if not unlisted:
                    raise
                added = [f"+{choice}" if choice in unlisted else choice for choice in choices]
                return _ask_hydra(files, config, name, added)
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        hint = suggestion(option, files.options(group))
        raise WeightsmithError(
            f"{name}: defaults: there is no conf/{error.missing_cfg_file}.yaml.{hint}"
        ) from None
    except RecursionError:
        raise WeightsmithError(f"{name}: the defaults lists form a cycle") from None
    except (HydraException, OmegaConfBaseException, ValueError, AssertionError) as error:
        raise WeightsmithError(f"{name}: defaults: {' '.join(str(error).split())}") from None


def _order(files: ConfigFiles, config: str, choices: Sequence[str]) -> list[tuple[str, str]]:
    overrides = OverridesParser.create().parse_overrides(list(choices)) if choices else []
    found = create_defaults_list(
        _Repository(files), config, overrides, prepend_hydra=False, skip_missing=False
    )
    return [(entry.config_path or "", entry.package or "") for entry in found.defaults]


@cache
def _as_config(text: str) -> Any:
    """Making a config is slow, and most recipes of a project have the same defaults. Hydra only reads it."""
    return OmegaConf.create(json.loads(text))


def _as_names(value: Any) -> Any:
    """In a defaults list, everything is a name: also `50` and `1.10`."""
    if isinstance(value, dict):
        return {str(key): _as_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_names(item) for item in value]
    return None if value is None else as_text(str(value))
