"""Finishing what a recipe takes from a training run's config with `${file:...}`.

A value in the file that can't be resolved is an error only if the recipe ends up with it. An override, or a
key beside `_kwargs_`, may still replace it. So it travels through composition as its own error message
between two private-use marks, and is refused at the end.
"""

import re
from typing import Any

from weightsmith.checkpoints.references import Unresolved
from weightsmith.recipes.plain_data import reads_file
from weightsmith.schema.base import child_key
from weightsmith.schema.conform import SchemaError

_OPEN, _OPEN_MISSING, _CLOSE = "\ue002", "\ue003", "\ue004"
_MARKED = re.compile(f"[{_OPEN}{_OPEN_MISSING}](.*?){_CLOSE}", re.DOTALL)
# The folder in which Hydra saves a run's config.
_HYDRAS_FOLDER = re.compile(r"\.hydra[/\\]")


def marked(error: Unresolved, path: str) -> str:
    """The text that stands for a value of the file at `path` that can't be resolved."""
    start = _OPEN_MISSING if error.is_missing else _OPEN
    return f"{start}in {path}, {error}{_CLOSE}"


def unresolved_in(text: str) -> str | None:
    """What is wrong with the first marked value in `text`, if it has one."""
    if match := _MARKED.search(text):
        return match[1]
    return None


def without_unresolved(value: Any, key: str = "") -> Any:
    """A copy of the data without the marked values that are not used. Raises if any other is left."""
    if isinstance(value, list):
        return [without_unresolved(item, f"{key}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, dict):
        return _used_entries(value, key, {})
    if isinstance(value, str) and (problem := unresolved_in(value)):
        raise SchemaError(
            key,
            f"{problem}. Give this key a value: with an override, or by writing it beside "
            "`_kwargs_: ${file:PATH,KEY}`, which supplies a target's other arguments.",
        )
    return value


def as_hydra_calls_it(written: Any, resolved: Any) -> Any:
    """The `resolved` model, with Hydra's default of `_convert_: none` for the targets that a run has called.

    Those are the targets that a file names, and those that get a mapping from a run's .hydra/ folder.
    """
    if isinstance(written, list) and isinstance(resolved, list) and len(written) == len(resolved):
        return [as_hydra_calls_it(*pair) for pair in zip(written, resolved, strict=True)]
    if isinstance(resolved, list) and reads_file(written):
        return [as_hydra_calls_it(written, item) for item in resolved]
    if not isinstance(resolved, dict):
        return resolved
    arguments = _with_kwargs(resolved)
    if "_convert_" in arguments:
        return resolved
    if "_target_" in arguments and _comes_from_a_run(written, resolved):
        return resolved | {"_convert_": "none"}
    if not arguments.get("_recursive_", True):
        return resolved
    return {name: as_hydra_calls_it(_written_for(name, written), item) for name, item in arguments.items()}


def _written_for(name: Any, written: Any) -> Any:
    """What the recipe has written for one key of a mapping: its own value, or the file that supplies it."""
    if isinstance(written, dict):
        return written.get(name, written.get("_kwargs_"))
    return written


def _comes_from_a_run(written: Any, target: dict[Any, Any]) -> bool:
    if reads_file(_written_for("_target_", written)):
        return True
    if not isinstance(written, dict):
        return False
    # An override may have spread `_kwargs_` already.
    mappings = [text for name, text in written.items() if isinstance(target.get(name, {}), dict)]
    return any(reads_file(text) and _HYDRAS_FOLDER.search(text) for text in mappings)


def _with_kwargs(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """The mapping's entries, over those that its `_kwargs_` supplies."""
    kwargs = mapping.get("_kwargs_")
    if not isinstance(kwargs, dict) or "_checkpoint_" in kwargs:
        return mapping
    written = {name: item for name, item in mapping.items() if name != "_kwargs_"}
    return written | {name: item for name, item in _with_kwargs(kwargs).items() if name not in written}


def _used_entries(mapping: dict[Any, Any], key: str, beside: dict[Any, Any]) -> dict[Any, Any]:
    """As `without_unresolved`. For a `_kwargs_`, `beside` has the keys that replace its own."""
    arguments = _with_kwargs(mapping) | beside
    is_partial = "_target_" in arguments and arguments.get("_partial_")
    used = {}
    for name, item in mapping.items():
        # Hydra leaves an argument of a partial that is `???` to whoever calls it.
        if is_partial and isinstance(item, str) and item.startswith(_OPEN_MISSING):
            continue
        if name == "_kwargs_" and isinstance(item, dict):
            used[name] = _used_entries(item, key, mapping | beside)
        elif name not in beside:
            used[name] = without_unresolved(item, child_key(key, name))
    return used
