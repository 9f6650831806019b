"""Command-line overrides: Hydra's grammar, without the need for `+`, and with text taken as typed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.recipes.plain_data import merged, split_first_key
from weightsmith.schema.scalars import as_boolean, as_text, infer_types, plain_scalar

# Values that the grammar would read as one word, so that Hydra need not be imported for them.
_WORD = re.compile(r"[\w./:@+*-]+")
# Only a number is captured. Quoted text and interpolations are matched so that numbers in them are skipped.
_QUOTED_OR_NUMBER = re.compile(
    r"""'[^']*'|"[^"]*"|\$\{[^}]*\}|(?<=[\[{,:])\s*([-+.\d][\w.+-]*)\s*(?=[,\]}])"""
)


@dataclass(frozen=True)
class Override:
    """One `KEY=VALUE` from the command line."""

    # The whole override, as it was typed.
    text: str
    # "", "+", "++" or "~".
    prefix: str
    keys: tuple[str, ...]
    # The text after the equals sign.
    raw: str

    def value(self) -> Any:
        """The value as plain data. Unquoted scalars may still be undecided: see schema/scalars.py."""
        if not self.raw:
            return ""
        if not _WORD.fullmatch(self.raw):
            return self._parse_with_hydra()
        # yes, no, on and off are words in this grammar, not booleans.
        if as_boolean(self.raw) is not None and self.raw.lower() not in ("true", "false"):
            return self.raw
        return plain_scalar(self.raw)

    def _parse_with_hydra(self) -> Any:
        from hydra.errors import HydraException

        from weightsmith.recipes.hydra_internals import parse_value

        try:
            # A build has no Hydra sweeps, so `a,b.ckpt` is one file name.
            return parse_value(_with_quoted_numbers(self.raw), if_sweep=self.raw)
        except HydraException as error:
            if self.raw[0] not in "[{'\"":
                return self.raw
            return self._parse_as_yaml(str(error).splitlines()[0])

    def _parse_as_yaml(self, hydra_problem: str) -> Any:
        """Hydra's grammar has no letters beyond ASCII and no = in a word. YAML has, and looks the same."""
        from weightsmith.recipes.config_files import read_yaml

        try:
            return read_yaml(f"key: {self.raw}".encode(errors="replace"), "").data["key"]
        except WeightsmithError:
            raise WeightsmithError(
                f"override {self.text}: the value can't be read: {hydra_problem}"
            ) from None


def parse_override(text: str) -> Override:
    """Split `text` into its prefix, keys and value. The value is parsed only when it is asked for."""
    key, equals, raw = text.partition("=")
    if not equals:
        if key.startswith("~"):
            raise WeightsmithError(
                f"doit takes '{key}' for a task's name. To delete a key, write '{key}=null'."
            )
        raise WeightsmithError(f"'{text}' is not an override: write KEY=VALUE")
    prefix = next(prefix for prefix in ("++", "+", "~", "") if key.startswith(prefix))
    keys = tuple(re.sub(r"\[(\d+)\]", r".\1", key.removeprefix(prefix)).split("."))
    if not all(keys):
        raise WeightsmithError(f"override {text}: the key has an empty part")
    return Override(text, prefix, keys, raw)


def apply_override(data: dict[Any, Any], override: Override, keys: Sequence[str]) -> None:
    """Set or delete the value at `keys` in `data`. Whether the key exists in the schema is checked later."""
    node: Any = data
    key, rest = _next_key(node, keys, override)
    while rest:
        node = _child_container(node, key, override)
        key, rest = _next_key(node, rest, override)

    value = override.value()
    if override.prefix == "~":
        if value is not None and infer_types(value) != infer_types(node[key]):
            current = as_text(str(node[key]))
            raise WeightsmithError(f"override {override.text}: the value to delete is {current}")
        del node[key]
    elif _holds(node, key):
        node[key] = merged(node[key], value)
    else:
        node[key] = value


def _next_key(node: Any, keys: Sequence[str], override: Override) -> tuple[Any, list[str]]:
    """The key or index in `node` that `keys` start with, and the keys that are left."""
    if isinstance(node, list):
        if not (keys[0].isdecimal() and int(keys[0]) < len(node)):
            raise WeightsmithError(
                f"override {override.text}: '{keys[0]}' is no index of a list of {len(node)}"
            )
        return int(keys[0]), list(keys[1:])
    key, rest = split_first_key(node, keys)
    if override.prefix == "~" and key not in node:
        hint = suggestion(str(key), map(str, node))
        raise WeightsmithError(f"override {override.text}: there is no key '{key}' to delete.{hint}")
    return key, rest


def _holds(node: Any, key: Any) -> bool:
    """Whether `node` has a key from `_next_key`, which gives only valid indexes for a list."""
    return isinstance(node, list) or key in node


def _child_container(node: Any, key: Any, override: Override) -> Any:
    """The mapping or list at `key`. A new mapping takes the place of a scalar or a missing value."""
    if _holds(node, key):
        child = node[key]
        if isinstance(child, dict | list):
            return child
        if isinstance(child, str) and "${" in child:
            raise WeightsmithError(f"override {override.text}: '{key}' is {child}; override that instead")
    node[key] = {}
    return node[key]


def _with_quoted_numbers(raw: str) -> str:
    """In a list or a mapping, quote the numbers that the grammar would rewrite, such as 1.10."""
    if raw[0] not in "[{":
        return raw

    def quote(match: re.Match[str]) -> str:
        if match[1]:
            value = plain_scalar(match[1])
            if isinstance(value, str) and value != match[1]:
                return f"'{value}'"
        return match[0]

    return _QUOTED_OR_NUMBER.sub(quote, raw)
