"""The last look at a draft's values: credentials are taken out, and frozen values get a mark."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from weightsmith.engine.sources.downloads import checkpoint_digests
from weightsmith.errors import listing
from weightsmith.record.draft import MISSING, Draft, Either, Frozen, Interpolation, Mark
from weightsmith.storage.pins import pin_of
from weightsmith.storage.secrets import is_key
from weightsmith.storage.urls import private_parts

# Under other names, such as `token`, only what looks like a key is one.
_PASSWORD = re.compile(r"passw|secret", re.IGNORECASE)


def review(draft: Draft, root: Path) -> None:
    for key in draft.keys:
        draft.keys[key] = _Review(draft, key).of(draft.keys[key])
    draft.signature = _Review(draft, "inputs").of(draft.signature)
    for artifact in draft.artifacts:
        of_keys = _Review(draft, "artifacts")
        artifact.keys = of_keys.of(artifact.keys)
        if of_keys.fits_one_checkpoint:
            source = draft.keys["source"]
            draft.keys["source"] = source | {"sha256": pin_of(checkpoint_digests(root / source["path"]))}
        artifact.signature = _Review(draft, "inputs").of(artifact.signature)
    draft.marks = list(dict.fromkeys(draft.marks))


def holds_secret(value: Any, name: str) -> bool:
    """Whether plain data has a credential in it. `name` is the key or the variable that it stands under."""
    if isinstance(value, dict):
        return any(holds_secret(item, str(key)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(holds_secret(item, name) for item in value)
    if not (isinstance(value, str) and value):
        return False
    if is_key(name, value) or _PASSWORD.search(name):
        return True
    if any(any(private_parts(url)) for url in re.findall(r"\w+://[^\s\"'#]+", value)):
        return True
    return any(is_key(variable, text) and text in value for variable, text in os.environ.items())


class _Review:
    """Of one of the recipe's top-level keys."""

    def __init__(self, draft: Draft, key: str) -> None:
        self._draft = draft
        self._key = key
        # The names of the frozen values, by their file and whether that is a checkpoint.
        self._frozen: dict[tuple[str, bool], dict[str, None]] = defaultdict(dict)

    @property
    def fits_one_checkpoint(self) -> bool:
        return any(is_checkpoint for _, is_checkpoint in self._frozen)

    def of(self, value: Any) -> Any:
        reviewed = self._value(value, self._key)
        for (file, is_checkpoint), names in self._frozen.items():
            text = f"the script computes {listing(names, 3)} from {file}, and here that is a fixed value."
            # The weights would no longer fit a model's arguments, but nothing checks a file's other entries.
            if is_checkpoint and self._key == "artifacts":
                self._draft.marks.append(
                    Mark("TODO", self._key, f"{text} So source.sha256 refuses any other checkpoint.")
                )
            else:
                self._draft.marks.append(Mark("NOTE", self._key, text))
        return reviewed

    def _value(self, value: Any, name: str) -> Any:
        if isinstance(value, Frozen):
            self._frozen[value.file, value.is_checkpoint][name] = None
            return self._value(value.value, name)
        if isinstance(value, Either):
            return Either(self._value(value.plain, name), self._value(value.literal, name))
        if isinstance(value, dict):
            return {
                key: self._value(item, name if key in ("value", "_args_") else str(key))
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._value(item, name) for item in value]
        if not holds_secret(value, name):
            return value
        if variable := next((variable for variable, text in os.environ.items() if text == value), None):
            return Interpolation(f"${{oc.env:{variable}}}")
        text = f"{name} holds a credential, which is left out. Remove it, or write ${{oc.env:NAME}}."
        self._draft.marks.append(Mark("TODO", self._key, text))
        return MISSING
