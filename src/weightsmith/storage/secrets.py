"""A recipe's secrets, kept out of whatever is written or shown.

They are the passwords and signatures in its URLs, and any free text from an environment variable.
`urls.redact` finds the first kind inside a URL. Knowing the recipe, we also find them on their own: as the
variable that a URL was made from, or in a library's error message.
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
# Names of variables and of query parameters that hold a credential.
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
    """What is recorded in place of a variable's value: its name and a digest. See `PLACEHOLDER`.

    The digest is slow to compute, so that trying passwords against it is slow too.
    """
    import hashlib

    digest = hashlib.pbkdf2_hmac(
        "sha256", os.fsencode(value), os.fsencode(f"weightsmith {name}"), 100_000, 16
    )
    prefix = "env-part" if is_part else "env"
    return f"${{{prefix}:{name}:{digest.hex()}}}"


def is_key(name: str, value: str) -> bool:
    """Whether a variable is plainly a credential, and is to be kept out even of the artifacts' own bytes."""
    is_named = _SECRET_NAME.search(name) or name.upper().endswith("_KEY")
    return bool(is_named and _KEY_LIKE.fullmatch(value))


class Secrets:
    """The secrets in some jobs, settings, plain data or lists of EnvText, and the ways to hide them."""

    def __init__(self, *data: Any) -> None:
        env_texts = list(_env_texts_in(data))
        # What is recorded in place of each text that came from the environment.
        self._placeholders = {env_text.text: env_text.shown for env_text in env_texts}
        # The name of each variable, by its value.
        self._variables = {value: name for env_text in env_texts for name, value in env_text.values.items()}
        # Each URL that has something to hide, as it may be shown.
        self._public_urls: dict[str, str] = {}
        # The passwords and signatures of those URLs.
        self._credentials: set[str] = set()
        # Each credential with what stands beside it in its URL, such as `sig=KEY`.
        self._phrases: set[str] = set()
        # All the values in their queries, whatever they are called.
        self._query_values: set[str] = set()
        if _may_hold_url(data):
            for text in _strings_in(data):
                for url in _urls_in(text):
                    self._add_url(url)

    def hide(self, text: str, is_variable: bool = False) -> str:
        """Hide the secrets in a message or a log. For `is_variable`, see `hide_in`."""
        text = self._hide_urls(text, is_variable)
        for value in sorted(self._variables, key=len, reverse=True):
            if len(value) >= SHORTEST_WORD:
                text = text.replace(value, f"${self._variables[value]}")
        return text

    def hide_in(self, data: Any, is_variable: bool = False) -> Any:
        """Hide the secrets in a recipe's keys.

        Set `is_variable` for `project.vars`. URLs are made from those, so any value of a query is hidden.
        """
        data = self.with_placeholders(data)
        if self._public_urls or _may_hold_url(data):
            return _map_strings(data, lambda text: self._hide_urls(text, is_variable))
        return data

    def with_placeholders(self, data: Any) -> Any:
        """A recipe's keys, with variables' names and digests for the text that came from them."""
        if not self._placeholders:
            return data
        return _map_strings(data, lambda text: self._placeholders.get(text, text), with_keys=False)

    def hide_echoes(self, data: Any) -> Any:
        """Hide the secrets that a format repeats in its details or checks.

        Those are full of names, so a variable's value is hidden only if it looks like a key.
        """
        keys = [value for value in self._variables if _KEY_LIKE.fullmatch(value)]
        if not (keys or self._public_urls or _may_hold_url(data)):
            return data
        return _map_strings(data, lambda text: _hide_words(keys, self._hide_urls(text, is_variable=False)))

    def hide_in_file(self, path: Path) -> None:
        """Hide the secrets in a log. It is edited in place, because a worker may still have it open."""
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            text = file.read().decode(errors="surrogateescape")
            hidden = self.hide(text)
            if hidden != text:
                file.seek(0)
                file.write(hidden.encode(errors="surrogateescape"))
                file.truncate()

    def are_in(self, path: Path) -> bool:
        """Whether a file holds a credential, so that `screen` would refuse it."""
        if not self._forbidden_bytes():
            return False
        with open(path, "rb") as file:
            blocks = iter(lambda: file.read(1 << 20), b"")
            return any(secret for _, secret in self._scan(blocks))

    def screen(self, name: str, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Pass on the blocks of a release's file, and refuse it if it holds a secret."""
        for block, secret in self._scan(blocks):
            if secret:
                raise WeightsmithError(
                    f"{name} holds {secret}, so it is not released. Look for it in the artifact's keys "
                    "or in what a command writes, and leave it out."
                )
            yield block

    def _hide_urls(self, text: str, is_variable: bool) -> str:
        if not self._public_urls:
            return redact(text)
        # Whole URLs first, because a space in a password or a query would end the URL for `redact`.
        for url in sorted(self._public_urls, key=len, reverse=True):
            text = text.replace(url, self._public_urls[url])
        words = list(self._phrases)
        if is_variable:
            words += [value for value in self._query_values if len(value) >= SHORTEST_WORD]
            words += self._credentials
        else:
            words += [credential for credential in self._credentials if len(credential) >= SHORTEST_WORD]
        return _hide_words(words, redact(text))

    def _scan(self, blocks: Iterable[bytes]) -> Iterator[tuple[bytes, str | None]]:
        """Each block, with a description of the secret that ends in it, if one does."""
        forbidden = self._forbidden_bytes()
        longest = max(map(len, forbidden), default=0)
        # The end of the previous block, since a secret may straddle two.
        tail = b""
        for block in blocks:
            window = tail + block
            descriptions = (description for secret, description in forbidden.items() if secret in window)
            yield block, next(descriptions, None)
            if forbidden:
                tail = window[-longest:]

    def _forbidden_bytes(self) -> dict[bytes, str]:
        """The bytes that no published file may hold, each with a description."""
        # Short texts are not searched for, since gigabytes of weights hold every one of them by chance.
        texts = [phrase for phrase in self._phrases if len(phrase) > SHORTEST_WORD]
        texts += [credential for credential in self._credentials if len(credential) >= _SHORTEST_UNIQUE]
        descriptions = dict.fromkeys(texts, "the password or signature of a URL")
        for value, name in self._variables.items():
            if is_key(name, value):
                descriptions[value] = f"the value of ${name}"
        return {text.encode(errors="replace"): description for text, description in descriptions.items()}

    def _add_url(self, url: str) -> None:
        public = public_url(url)
        if public == url:
            return
        self._public_urls[url] = public
        user, query = private_parts(url)
        password = user.partition(":")[2]
        if password:
            self._add_credential(password, f"{user}@", public)
        elif len(user) >= _SHORTEST_UNIQUE:
            # A long user without a password is a token. A short one is a name, which is no secret.
            self._add_credential(user, f"{user}@", public)
        for parameter in re.split("[&#]", query):
            if parameter in public:
                continue
            name, _, value = parameter.partition("=")
            self._query_values |= _spellings(value or name)
            if _is_credential_parameter(name, value):
                self._add_credential(value, parameter, public)

    def _add_credential(self, credential: str, phrase: str, public: str) -> None:
        self._phrases |= _spellings(phrase)
        # A password that is also a word of the public URL is hidden only in its phrase.
        if credential not in public:
            self._credentials |= _spellings(credential)


def _env_texts_in(data: Iterable[Any]) -> Iterator[EnvText]:
    for item in data:
        if isinstance(item, Job):
            yield from item.env_texts
        elif isinstance(item, list | tuple):
            yield from (element for element in item if isinstance(element, EnvText))


def _may_hold_url(data: Any) -> bool:
    """Most recipes hold no URL, which this shows much sooner than a walk through them."""
    return "://" in repr(data)


def _urls_in(text: str) -> list[str]:
    """A text that starts as a URL is one as a whole, even if it has spaces."""
    if "://" not in text:
        return []
    if re.match(r"[\w+]+://", text):
        return [text]
    return re.findall(r"""\w+://[^\s"']+""", text)


def _is_credential_parameter(name: str, value: str) -> bool:
    if name.lower() in ("key", "code"):
        # These names have innocent uses too.
        return len(value) >= _SHORTEST_UNIQUE
    return bool(value and _SECRET_NAME.search(name))


def _spellings(text: str) -> set[str]:
    """A part of a URL as it is written, and with its escapes decoded."""
    return {text, unquote(text)}


def _hide_words(words: Iterable[str], text: str) -> str:
    present = [word for word in words if word in text]
    for word in sorted(present, key=len, reverse=True):
        pattern = re.escape(word)
        if len(word) < _SHORTEST_UNIQUE:
            # A short one is not hidden inside a longer word, unless that is only an escape such as %3D or \n.
            pattern = r"(?:(?<![^\W_])|(?<=%[0-9A-Fa-f]{2})|(?<=\\[nt]))" + pattern
            if word[-1].isalnum():
                pattern += r"(?![^\W_])"
        text = re.sub(pattern, HIDDEN, text)
    return text


def _map_strings(data: Any, change: Callable[[str], str], with_keys: bool = True) -> Any:
    """A copy of plain data with `change` applied to each string. Tuples become lists."""
    if isinstance(data, str):
        return change(data)
    if isinstance(data, list | tuple):
        return [_map_strings(item, change, with_keys) for item in data]
    if not isinstance(data, dict):
        return data
    if with_keys:
        return {_map_strings(key, change): _map_strings(value, change) for key, value in data.items()}
    return {key: _map_strings(value, change, with_keys=False) for key, value in data.items()}


def _strings_in(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, msgspec.Struct):
        yield from _strings_in(msgspec.structs.astuple(data))
    elif isinstance(data, dict):
        yield from _strings_in(list(data.items()))
    elif isinstance(data, list | tuple):
        for item in data:
            yield from _strings_in(item)
