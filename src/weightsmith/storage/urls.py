"""URLs as they may be shown: a password or a signed query is a secret."""

import re
from urllib.parse import quote, unquote

HTTP_SCHEMES = ("http", "https")
S3_SCHEMES = ("s3", "s3a")

# These patterns are compiled on first use, which a build with nothing to do never gets to.
# `USER:PASSWORD@` or `USER@`. A password may hold any of /?#@. A port is no password, and the Hub's
# REPO@REVISION no user.
_USER = r"(?<=://)(?:[^/\s:@\[]*:(?!\d*/|\d+\?)[^\s@]*@(?:[^/\s?]*@)?|(?<!hf://)[^/\s?]*@)"
# A URL in running text, up to the end of its query or fragment. The group is the part before those.
_QUERY = r"(://[^\s?#]*)[?#]\S*?(?=['\")\],.:;]*(?:\s|$))"
# These parameters of S3, Azure and Google name an object's version. They grant no access.
_VERSION = r"[?&]((?:versionId|versionid|generation)=[\w.%+:/=-]+)(?=[&#]|$)"


def redact(text: str) -> str:
    """`text` without the users, passwords and query strings of the URLs in it."""
    if "://" not in text:
        return text
    text = re.sub(_USER, "", text)
    return re.sub(_QUERY, lambda match: match[1] + _version_query(match[0]), text)


def public_url(url: str) -> str:
    """A URL without its secrets. Unlike `redact`, it takes all of the text for one URL, spaces included."""
    url = re.sub(_USER, "", url.replace(" ", "\0")).replace("\0", " ")
    return re.split("[?#]", url)[0] + _version_query(url)


def scheme_of(url: str) -> str:
    """The scheme in lower case, such as `https`."""
    return url.partition("://")[0].lower()


def has_user(url: str) -> bool:
    """Whether a user's name, with or without a password, comes before the host."""
    return re.search(_USER, url) is not None


def with_escaped_user(url: str) -> str:
    """The URL with its user and password percent-encoded.

    A client would take a password with /, ? or # for the host, and quote it in its error message.
    """
    return re.sub(_USER, lambda match: quote(match[0].removesuffix("@"), safe="%:") + "@", url, count=1)


def private_parts(url: str) -> tuple[str, str]:
    """The user with the password, and the query with the fragment. Either may be empty."""
    user = ""
    if match := re.search(_USER, url.replace(" ", "\0")):
        user = url[match.start() : match.end() - 1]
        url = url[match.end() :]
    query = "".join(re.split("[?#]", url, maxsplit=1)[1:])
    return user, query


def without_secrets(text: str, url: str) -> str:
    """Hide the secrets of `url` in a library's message about it, which may quote any part of it."""
    user, query = private_parts(url)
    password = user.partition(":")[2]
    for secret in (user, password, query):
        if len(secret) > 3:
            text = text.replace(secret, "...").replace(unquote(secret), "...")
    return redact(text)


def _version_query(url: str) -> str:
    """A query that holds only the URL's version, such as `?versionId=3`. Empty if it names none."""
    _, mark, query = url.partition("?")
    if match := re.search(_VERSION, mark + query):
        return f"?{match[1]}"
    return ""
