"""What a failed transfer means, whichever library reports it."""

import errno
import ssl
from collections.abc import Iterator

from weightsmith.storage.urls import without_secrets

_OUR_OWN_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_LONGEST_MESSAGE = 300
# botocore's, by name because it is an extra.
_CREDENTIAL_ERRORS = (
    "CredentialRetrievalError",
    "NoCredentialsError",
    "PartialCredentialsError",
    "ProfileNotFound",
    "SSOError",
    "TokenRetrievalError",
)


def status_of(error: BaseException) -> int | None:
    """The HTTP status in an error of aiohttp, httpx or botocore."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(cause, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int) and status >= 400:
            return status
    return None


def is_transient(error: BaseException) -> bool:
    """Whether another try may help."""
    if status := status_of(error):
        return status in (408, 429) or status >= 500
    lasting = (FileNotFoundError, PermissionError, ssl.SSLCertVerificationError, NotImplementedError)
    return not (
        is_disk_error(error)
        or lacks_credentials(error)
        or isinstance(error, ValueError | TypeError | ImportError)
        or any(isinstance(cause, lasting) for cause in _causes(error))
    )


def is_disk_error(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _OUR_OWN_DISK


def is_denied(error: BaseException) -> bool:
    return status_of(error) in (401, 403) or isinstance(error, PermissionError)


def lacks_credentials(error: BaseException) -> bool:
    return any(
        kind.__name__ in _CREDENTIAL_ERRORS for cause in _causes(error) for kind in type(cause).__mro__
    )


def describe_failure(error: BaseException, url: str) -> str:
    """A short phrase that holds none of the URL's secrets."""
    status = status_of(error)
    if is_denied(error):
        return f"access is denied{f' (HTTP {status})' if status else ''}"
    if status == 404 or isinstance(error, FileNotFoundError):
        return "it is not there"
    if status:
        return f"the server answers with HTTP {status}"
    if any(type(cause).__name__.endswith("TimeoutError") for cause in _causes(error)):
        return "the server does not answer in time"
    if type(error).__name__ == "ClientPayloadError":
        return "the connection broke before the end of the file"
    text = without_secrets(str(error), url).strip().partition("\n")[0].rstrip(".")
    return text[:_LONGEST_MESSAGE] or type(error).__name__


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
