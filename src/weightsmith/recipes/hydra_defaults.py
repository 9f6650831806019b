"""Which configs a `defaults` list merges, and in what order. Hydra decides, and its errors are explained."""

import json
from collections.abc import Sequence

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.recipes.config_files import ConfigFiles
from weightsmith.recipes.hydra_internals import as_names, expand_defaults
from weightsmith.recipes.reads import Reads


def defaults_order(files: ConfigFiles, config: str, choices: Sequence[str]) -> list[tuple[str, str]]:
    """The configs to merge, in order, each with its package. `choices` are overrides of config groups.

    Most recipes of a project have the same defaults, and Hydra is asked only for the first of them.
    """
    # A record of its own shows which reads Hydra's answer depends on.
    traced = ConfigFiles(files.environment, Reads(), files.folders)
    primary = traced.load(config)
    assert primary is not None
    group = config.rpartition("/")[0]
    key = json.dumps([files.folders, group, primary.package, as_names(primary.data.get("defaults")), choices])
    cache = files.environment.orders
    if key not in cache:
        primary_reads = set(traced.reads.seen)
        order = _ask_hydra(traced, config, primary.name, choices)
        reads = {name: answer for name, answer in traced.reads.seen.items() if name not in primary_reads}
        # The primary config is stored as None, so that the order holds for other recipes too.
        shared_order = [(None if path == config else path, package) for path, package in order]
        cache[key] = shared_order, reads
    shared_order, reads = cache[key]
    files.reads.seen |= reads
    return [(config if path is None else path, package) for path, package in shared_order]


def _ask_hydra(files: ConfigFiles, config: str, name: str, choices: Sequence[str]) -> list[tuple[str, str]]:
    """`expand_defaults`, with Hydra's errors turned into ours, which start with the file's `name`."""
    try:
        return _expand_adding_groups(files, config, choices)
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


def _expand_adding_groups(files: ConfigFiles, config: str, choices: Sequence[str]) -> list[tuple[str, str]]:
    """Hydra wants a + before a choice from a group that no defaults list names. We add it for the user."""
    try:
        return expand_defaults(files, config, choices)
    except HydraException as error:
        # Only the message, which suggests the form with +, tells which choice it was.
        unlisted = [choice for choice in choices if f"+{choice}".replace("'", "") in str(error)]
        if not unlisted:
            raise
    added = [f"+{choice}" if choice in unlisted else choice for choice in choices]
    return _expand_adding_groups(files, config, added)
