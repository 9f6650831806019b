"""URLs as they may be shown: a password or a signed query is a secret."""

import re
from urllib.parse import quote, unquote

HTTP_SCHEMES = ("http", "https")
S3_SCHEMES = ("s3", "s3a")

# These are compiled on first use, which a build with nothing to do never gets to.
# A password may hold any of /?#@. A port is no password, and the Hub's REPO@REVISION no user.
_USER = r"(?<=://)(?:[^/\s:@\[]*:(?!\d*/|\d+\?)[^\s@]*@(?:[^/\s?]*@)?|(?<!hf://)[^/\s?]*@)"
_QUERY = r"(://[^\s?#]*)[?#]\S*?(?=['\")\],.:;]*(?:\s|$))"


# These parameters of S3, Azure and Google name an object's version. They grant no access.
_VERSION = r"[?&]((?:versionId|versionid|generation)=[\w.%+:/=-]+)(?=[&#]|$)"


def redact(text: str) -> str:
    """`text` without the users, passwords and query strings of the URLs in it."""
    if "://" not in text:
        return text
    return re.sub(_QUERY, lambda found: found[1] + _version_in(found[0]), re.sub(_USER, "", text))


def public_url(url: str) -> str:
    """For text that is one URL as a whole, in which a space ends nothing."""
    url = re.sub(_USER, "", url.replace(" ", "\0")).replace("\0", " ")
    return re.split("[?#]", url)[0] + _version_in(url)


def _version_in(url: str) -> str:
    return f"?{found[1]}" if (found := re.search(_VERSION, url[len(url.partition("?")[0]) :])) else ""


def has_user(url: str) -> bool:
    return re.search(_USER, url) is not None


def with_escaped_user(url: str) -> str:
    """A client would take a password with /, ? or # for the host, and quote it in its complaint."""
    return re.sub(_USER, lambda found: quote(found[0][:-1], safe="%:") + "@", url, count=1)


def private_parts(url: str) -> tuple[str, str]:
    """The user with the password, and the query with the fragment."""
    found = re.search(_USER, url.replace(" ", "\0"))
    user, rest = (url[found.start() : found.end() - 1], url[found.end() :]) if found else ("", url)
    return user, "".join(re.split("[?#]", rest, maxsplit=1)[1:])


def without_secrets(text: str, url: str) -> str:
    """A library's message about `url`, which may quote any part of it."""
    user, query = private_parts(url)
    for secret in (user, user.partition(":")[2], query):
        if len(secret) > 3:
            text = text.replace(secret, "...").replace(unquote(secret), "...")
    return redact(text)


def scheme_of(url: str) -> str:
    return url.partition("://")[0].lower()
