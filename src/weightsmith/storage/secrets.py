"""The passwords and signatures in a recipe's URLs, kept out of whatever is written or shown.

`urls.redact` finds them inside a URL. Knowing the recipe, we also find them on their own: as the
variable that a URL was made from, or in a library's complaint.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from weightsmith.errors import WeightsmithError
from weightsmith.storage.urls import private_parts, public_url, redact

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"sig($|nature)|token$|secret|passw|pwd|credential|auth($|oriz)|(api|access).?key|jwt", re.IGNORECASE
)
# A shorter text may well mean something else where it stands alone.
_SHORTEST_WORD = 6
# A key this long means nothing else, wherever it stands.
_SHORTEST_UNIQUE = 20


class Secrets:
    def __init__(self, *data: Any) -> None:
        """`data` is jobs, settings or plain data."""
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
        """A variable is what URLs are made from, so in one, any value of a query counts."""
        if not self._urls:
            return redact(text)
        # Whole first, because a space in a password or a query would end the URL for `redact`.
        for url in sorted(self._urls, key=len, reverse=True):
            text = text.replace(url, self._urls[url])
        words = [
            word for word in (self._values if is_variable else self._keys) if len(word) >= _SHORTEST_WORD
        ]
        return _without([*self._phrases, *words, *(self._keys if is_variable else ())], redact(text))

    def hide_in(self, data: Any, is_variable: bool = False) -> Any:
        return self._hide_in(data, is_variable) if self._urls or "://" in repr(data) else data

    def _hide_in(self, data: Any, is_variable: bool = False) -> Any:
        if isinstance(data, dict):
            return {self._hide_in(key): self._hide_in(value, is_variable) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self._hide_in(item, is_variable) for item in data]
        return self.hide(data, is_variable) if isinstance(data, str) else data

    def hide_in_file(self, path: Path) -> None:
        """In place, because a worker may still have the log open."""
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            text = file.read().decode(errors="surrogateescape")
            if (hidden := self.hide(text)) != text:
                file.seek(0)
                file.write(hidden.encode(errors="surrogateescape"))
                file.truncate()

    def screen(self, name: str, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Pass on the blocks of a release's file, and refuse it if it holds a secret."""
        # Short texts are not searched for, since gigabytes of weights hold every one of them by chance.
        texts = [phrase for phrase in self._phrases if len(phrase) > _SHORTEST_WORD]
        texts += [key for key in self._keys if len(key) >= _SHORTEST_UNIQUE]
        wanted, tail = [text.encode(errors="replace") for text in texts], b""
        for block in blocks:
            if wanted:
                seen = tail + block
                if any(each in seen for each in wanted):
                    raise WeightsmithError(
                        f"{name} holds the password or signature of a URL, so it is not released. Look for "
                        "the URL in the artifact's keys or in what a command writes, and leave it out."
                    )
                tail = seen[-max(map(len, wanted)) :]
            yield block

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


def _strings(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, msgspec.Struct):
        yield from _strings(msgspec.structs.astuple(data))
    elif isinstance(data, dict | list | tuple):
        for item in data.items() if isinstance(data, dict) else data:
            yield from _strings(item)
