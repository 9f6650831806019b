"""A recipe's secrets, kept out of whatever is written or shown.

They are the passwords and signatures in its URLs, and any free text from an environment variable.
`urls.redact` finds the first kind inside a URL. Knowing the recipe, we also find them on their own: as the
variable that a URL was made from, or in a library's complaint.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from weightsmith.errors import WeightsmithError
from weightsmith.schema.job import EnvText, Job
from weightsmith.storage.urls import private_parts, public_url, redact

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"sig($|nature)|token$|secret|passw|pwd|credential|auth($|oriz)|(api|access).?key|jwt", re.IGNORECASE
)
# A shorter text may well mean something else where it stands alone.
SHORTEST_WORD = 6
# A key this long means nothing else, wherever it stands.
_SHORTEST_UNIQUE = 20
# What tokens and keys look like. Paths, words and numbers of versions mostly don't.
_KEY_LIKE = re.compile(r"(?![/.])[\w+/=.-]{16,}")
# What is recorded for a variable's value, or for a part of it that was decoded.
PLACEHOLDER = re.compile(r"\$\{env(?P<part>-part)?:(?P<name>[^:{}]+):[0-9a-f]{32}\}")


@cache
def placeholder(name: str, value: str, is_part: bool = False) -> str:
    """The digest is slow to compute, so that trying passwords against it is slow too."""
    import hashlib

    digest = hashlib.pbkdf2_hmac(
        "sha256", os.fsencode(value), os.fsencode(f"weightsmith {name}"), 100_000, 16
    )
    return f"${{env{'-part' if is_part else ''}:{name}:{digest.hex()}}}"


def is_key(name: str, value: str) -> bool:
    """Whether a variable is plainly a credential, and is to be kept out even of the artifacts' own bytes."""
    is_named = _SECRET_NAME.search(name) or name.upper().endswith("_KEY")
    return bool(is_named and _KEY_LIKE.fullmatch(value))


class Secrets:
    def __init__(self, *data: Any) -> None:
        """`data` is jobs, settings, plain data, or lists of EnvText."""
        listed = (each.env_texts if isinstance(each, Job) else each for each in data)
        texts = [
            each
            for items in listed
            if isinstance(items, list | tuple)
            for each in items
            if isinstance(each, EnvText)
        ]
        # What is recorded for each text from the environment, and the name of each variable by its value.
        self._recorded = {each.text: each.shown for each in texts}
        self._names = {value: name for each in texts for name, value in each.values.items()}
        # Each URL that has something to hide, as it may be shown.
        self._urls: dict[str, str] = {}
        # Passwords and signatures; and all the values of queries, whatever they are called.
        self._keys: set[str] = set()
        self._values: set[str] = set()
        # A key with what stands beside it in its URL, such as `sig=KEY`.
        self._phrases: set[str] = set()
        # Most recipes hold no URL, which this shows much sooner than a walk through them.
        for text in _strings(data) if "://" in repr(data) else ():
            if "://" in text:
                is_whole = re.match(r"[\w+]+://", text)
                for url in [text] if is_whole else re.findall(r"""\w+://[^\s"']+""", text):
                    self._learn(url)

    def hide(self, text: str, is_variable: bool = False) -> str:
        """For a message or a log. With `is_variable`, see `hide_in`."""
        text = self._without_urls(text, is_variable)
        for value in sorted(self._names, key=len, reverse=True):
            if len(value) >= SHORTEST_WORD:
                text = text.replace(value, f"${self._names[value]}")
        return text

    def hide_in(self, data: Any, is_variable: bool = False) -> Any:
        """For a recipe's keys. In `project.vars`, which URLs are made from, any value of a query counts."""
        data = self.with_placeholders(data)
        if self._urls or "://" in repr(data):
            return _mapped(data, lambda text: self._without_urls(text, is_variable))
        return data

    def with_placeholders(self, data: Any) -> Any:
        """A recipe's keys, with variables' names and digests for the text that came from them."""
        if not self._recorded:
            return data
        return _mapped(data, lambda text: self._recorded.get(text, text), with_keys=False)

    def hide_echoes(self, data: Any) -> Any:
        """For what a format reports. That is full of names, so only a value that looks like a key counts."""
        keys = [value for value in self._names if _KEY_LIKE.fullmatch(value)]
        if not (keys or self._urls or "://" in repr(data)):
            return data
        return _mapped(data, lambda text: _without(keys, self._without_urls(text, False)))

    def _without_urls(self, text: str, is_variable: bool) -> str:
        if not self._urls:
            return redact(text)
        # Whole first, because a space in a password or a query would end the URL for `redact`.
        for url in sorted(self._urls, key=len, reverse=True):
            text = text.replace(url, self._urls[url])
        words = [word for word in (self._values if is_variable else self._keys) if len(word) >= SHORTEST_WORD]
        return _without([*self._phrases, *words, *(self._keys if is_variable else ())], redact(text))

    def hide_in_file(self, path: Path) -> None:
        """In place, because a worker may still have the log open."""
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            text = file.read().decode(errors="surrogateescape")
            if (hidden := self.hide(text)) != text:
                file.seek(0)
                file.write(hidden.encode(errors="surrogateescape"))
                file.truncate()

    def are_in(self, path: Path) -> bool:
        """Whether `screen` would refuse the file."""
        if not self._screened():
            return False
        with open(path, "rb") as file:
            return any(found for _, found in self._searched(iter(lambda: file.read(1 << 20), b"")))

    def screen(self, name: str, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Pass on the blocks of a release's file, and refuse it if it holds a secret."""
        for block, found in self._searched(blocks):
            if found:
                raise WeightsmithError(
                    f"{name} holds {found}, so it is not released. Look for it in the artifact's keys "
                    "or in what a command writes, and leave it out."
                )
            yield block

    def _searched(self, blocks: Iterable[bytes]) -> Iterator[tuple[bytes, str | None]]:
        """Each block, with the kind of secret that ends in it, if one does."""
        wanted, tail = self._screened(), b""
        for block in blocks:
            seen = tail + block
            yield block, next((wanted[each] for each in wanted if each in seen), None)
            tail = seen[-max(map(len, wanted)) :] if wanted else b""

    def _screened(self) -> dict[bytes, str]:
        """The bytes that no published file may hold, each with what it is."""
        # Short texts are not searched for, since gigabytes of weights hold every one of them by chance.
        texts = [phrase for phrase in self._phrases if len(phrase) > SHORTEST_WORD]
        texts += [key for key in self._keys if len(key) >= _SHORTEST_UNIQUE]
        what = dict.fromkeys(texts, "the password or signature of a URL")
        what |= {value: f"the value of ${key}" for value, key in self._names.items() if is_key(key, value)}
        return {text.encode(errors="replace"): words for text, words in what.items()}

    def _learn(self, url: str) -> None:
        if (shown := public_url(url)) == url:
            return
        self._urls[url] = shown
        user, query = private_parts(url)
        # A user without a password is a token, or else a name that is no secret on its own.
        key = user.partition(":")[2] or (user if len(user) >= _SHORTEST_UNIQUE else "")
        found = [(f"{user}@", key)] if key else []
        for pair in re.split("[&#]", query):
            name, _, value = pair.partition("=")
            if pair not in shown:
                self._values |= _spellings(value or name)
                is_long = name.lower() in ("key", "code") and len(value) >= _SHORTEST_UNIQUE
                found += [(pair, value)] if value and (is_long or _SECRET_NAME.search(name)) else []
        for phrase, key in found:
            self._phrases |= _spellings(phrase)
            self._keys |= set() if key in shown else _spellings(key)


def _spellings(text: str) -> set[str]:
    return {text, unquote(text)}


def _without(words: Iterable[str], text: str) -> str:
    for word in sorted((word for word in words if word in text), key=len, reverse=True):
        # Not inside a longer word, unless that is only an escape such as %3D or \n.
        before = r"(?:(?<![^\W_])|(?<=%[0-9A-Fa-f]{2})|(?<=\\[nt]))" if len(word) < _SHORTEST_UNIQUE else ""
        after = r"(?![^\W_])" if before and word[-1].isalnum() else ""
        text = re.sub(before + re.escape(word) + after, HIDDEN, text)
    return text


def _mapped(data: Any, change: Callable[[str], str], with_keys: bool = True) -> Any:
    if isinstance(data, dict):
        return {
            _mapped(key, change) if with_keys else key: _mapped(value, change, with_keys)
            for key, value in data.items()
        }
    if isinstance(data, list | tuple):
        return [_mapped(item, change, with_keys) for item in data]
    return change(data) if isinstance(data, str) else data


def _strings(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, msgspec.Struct):
        yield from _strings(msgspec.structs.astuple(data))
    elif isinstance(data, dict | list | tuple):
        for item in data.items() if isinstance(data, dict) else data:
            yield from _strings(item)
