"""Command-line overrides: Hydra's grammar, without the need for `+`, and with text taken as typed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.recipes.plain_data import merged
from weightsmith.schema.scalars import as_boolean, as_text, plain_scalar, settle

# Values that the grammar would read as one word, so that Hydra need not be imported for them.
_WORD = re.compile(r"[\w./:@+*-]+")
_QUOTED_OR_NUMBER = re.compile(
    r"""'[^']*'|"[^"]*"|\$\{[^}]*\}|(?<=[\[{,:])\s*([-+.\d][\w.+-]*)\s*(?=[,\]}])"""
)


@dataclass(frozen=True)
class Override:
    text: str
    # "", "+", "++" or "~".
    prefix: str
    keys: tuple[str, ...]
    raw: str

    def value(self) -> Any:
        if _WORD.fullmatch(self.raw):
            # yes, no, on and off are words in this grammar.
            is_word = as_boolean(self.raw) is not None and self.raw.lower() not in ("true", "false")
            return self.raw if is_word else plain_scalar(self.raw)
        return self._parsed() if self.raw else ""

    def _parsed(self) -> Any:
        from hydra.core.override_parser.overrides_parser import OverridesParser
        from hydra.errors import HydraException

        try:
            parsed = OverridesParser.create().parse_overrides([f"key={_keeping_text(self.raw)}"])[0]
        except HydraException as error:
            if self.raw[0] not in "[{'\"":
                return self.raw
            return self._parsed_as_yaml(str(error).splitlines()[0])
        # A build has no Hydra sweeps, so `a,b.ckpt` is one file name.
        return self.raw if parsed.is_sweep_override() else parsed.value()

    def _parsed_as_yaml(self, problem: str) -> Any:
        """The grammar has no letters beyond ASCII, and no = in a word; YAML's lists look the same."""
        from weightsmith.recipes.yaml_files import read_yaml

        try:
            return read_yaml(f"key: {self.raw}".encode(errors="replace"), "").data["key"]
        except WeightsmithError:
            raise WeightsmithError(f"override {self.text}: the value can't be read: {problem}") from None


def _keeping_text(raw: str) -> str:
    """In a list or a mapping, quote the numbers that the grammar would rewrite, such as 1.10."""

    def kept(found: re.Match[str]) -> str:
        value = plain_scalar(found[1]) if found[1] else None
        return f"'{value}'" if isinstance(value, str) and value != found[1] else found[0]

    return _QUOTED_OR_NUMBER.sub(kept, raw) if raw[0] in "[{" else raw


def parse_override(text: str) -> Override:
    key, equals, raw = text.partition("=")
    if not equals:
        if key.startswith("~"):
            raise WeightsmithError(
                f"doit takes '{key}' for a task's name. To delete a key, write '{key}=null'."
            )
        raise WeightsmithError(f"'{text}' is not an override: write KEY=VALUE")
    prefix = next(prefix for prefix in ("++", "+", "~", "") if key.startswith(prefix))
    keys = tuple(re.sub(r"\[(\d+)\]", r".\1", key[len(prefix) :]).split("."))
    if not all(keys):
        raise WeightsmithError(f"override {text}: the key has an empty part")
    return Override(text, prefix, keys, raw)


def apply_override(data: dict[Any, Any], override: Override, keys: Sequence[str]) -> None:
    """Set or delete the value at `keys` in `data`. Whether the key exists in the schema is checked later."""
    node: Any = data
    rest = list(keys)
    while True:
        key, rest = _next_key(node, rest, override)
        present = isinstance(node, list) or key in node
        if override.prefix == "~" and not present:
            hint = suggestion(str(key), map(str, node))
            raise WeightsmithError(f"override {override.text}: there is no key '{key}' to delete.{hint}")
        if not rest:
            break
        if not (present and isinstance(node[key], dict | list)):
            if present and isinstance(node[key], str) and "${" in node[key]:
                raise WeightsmithError(
                    f"override {override.text}: '{key}' is {node[key]}; override that instead"
                )
            node[key] = {}
        node = node[key]
    value = override.value()
    if override.prefix != "~":
        node[key] = merged(node[key], value) if present else value
    elif value is None or settle(value) == settle(node[key]):
        del node[key]
    else:
        raise WeightsmithError(f"override {override.text}: the value to delete is {as_text(str(node[key]))}")


def _next_key(node: Any, keys: list[str], override: Override) -> tuple[Any, list[str]]:
    if isinstance(node, list):
        if not (keys[0].isdecimal() and int(keys[0]) < len(node)):
            raise WeightsmithError(
                f"override {override.text}: '{keys[0]}' is no index of a list of {len(node)}"
            )
        return int(keys[0]), keys[1:]
    # The longest key that exists, since a key may hold dots: an input named preact.conv1.
    by_text = {str(key): key for key in node}
    for length in range(len(keys), 0, -1):
        if (name := ".".join(keys[:length])) in by_text:
            return by_text[name], keys[length:]
    return keys[0], keys[1:]
