"""fsspec's file systems, set up so that none waits for ever."""

import importlib.util
from typing import Any
from urllib.parse import quote

from weightsmith.errors import WeightsmithError, missing_extra
from weightsmith.storage.urls import (
    HTTP_SCHEMES,
    S3_SCHEMES,
    has_user,
    public_url,
    scheme_of,
    with_escaped_user,
    without_secrets,
)

_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 30
# S3 holds several parts in memory at once.
_PART_SIZE = 8 << 20


def open_filesystem(url: str) -> tuple[Any, str]:
    """The file system, and the URL's path in it. fsspec's own configuration wins over our defaults."""
    import fsspec

    scheme = scheme_of(url)
    configured = fsspec.config.conf.get(scheme, {})
    if scheme in HTTP_SCHEMES:
        without_fragment = with_escaped_user(url).partition("#")[0]
        return _open_http(scheme, configured), _percent_encode(without_fragment)
    if scheme in S3_SCHEMES:
        return _open_s3(url, configured), url.partition("://")[2]
    try:
        system, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise WeightsmithError(
            f"{public_url(url)} can't be opened: {without_secrets(str(error), url)}"
        ) from None
    return system, path


def _open_http(scheme: str, configured: dict[str, Any]) -> Any:
    import aiohttp
    import fsspec

    client = {
        # aiohttp's default timeout ends every transfer after five minutes.
        "timeout": aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS),
        # Use proxies and ~/.netrc.
        "trust_env": True,
        "requote_redirect_url": False,
        "middlewares": (_percent_encode_request,),
        **configured.get("client_kwargs", {}),
    }
    return fsspec.filesystem(scheme, client_kwargs=client, encoded=True, use_listings_cache=False)


def _percent_encode(url: str) -> str:
    """Escape what a URL may not hold. Existing escapes stay as they are, or a signature would break."""
    return quote(url, safe="%/:?@!$&'()*+,;=[]~", errors="surrogateescape")


async def _percent_encode_request(request: Any, send: Any) -> Any:
    """An aiohttp middleware, for careless servers that redirect to a URL with a space or an umlaut."""
    url = request.url
    request.url = type(url)(f"{url.origin()}{_percent_encode(url.raw_path_qs)}", encoded=True)
    return await send(request)


def _open_s3(url: str, configured: dict[str, Any]) -> Any:
    import fsspec

    if has_user(url):
        raise WeightsmithError(
            f"{public_url(url)}: an s3:// URL can't hold credentials. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        )
    if importlib.util.find_spec("s3fs") is None:
        raise missing_extra(public_url(url), "s3fs", "s3")
    timeouts = {
        "connect_timeout": _CONNECT_SECONDS,
        "read_timeout": _SILENCE_SECONDS,
        "retries": {"mode": "standard", "total_max_attempts": 1},
    }
    options = {
        "default_block_size": _PART_SIZE,
        **configured,
        "config_kwargs": timeouts | configured.get("config_kwargs", {}),
        # Only on request, because listing a folder's versions needs a permission of its own.
        "version_aware": "?versionId=" in url,
        "use_listings_cache": False,
        "skip_instance_cache": True,
    }
    system = fsspec.filesystem("s3", **options)
    # A public bucket needs no credentials, but botocore refuses to ask without them.
    if not (system.anon or system.key or _has_credentials(system)):
        system = fsspec.filesystem("s3", **options | {"anon": True})
    # Our callers retry.
    system.retries = 1
    return system


def _has_credentials(system: Any) -> bool:
    from fsspec.asyn import sync

    system.connect()
    return sync(system.loop, system.session.get_credentials) is not None
