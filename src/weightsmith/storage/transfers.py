"""What a failed transfer means, whichever library reports it."""

import errno
import re
import ssl
import time
from collections.abc import Iterator
from email.utils import mktime_tz, parsedate_tz

from weightsmith.errors import WeightsmithError
from weightsmith.storage.partials import InterruptedDownloadError
from weightsmith.storage.urls import HTTP_SCHEMES, S3_SCHEMES, scheme_of, without_secrets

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
_CREDENTIALS_HINTS = {
    "hf": "Log in with `hf auth login`, or set HF_TOKEN.",
    **dict.fromkeys(HTTP_SCHEMES, "A signed URL may have expired; passwords are read from ~/.netrc."),
    **dict.fromkeys(S3_SCHEMES, "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."),
}


class ChangedError(Exception):
    """What arrived is not the file that was asked for, and another try may bring it."""

    def __str__(self) -> str:
        return super().__str__() or "it keeps changing on the server"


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
    if isinstance(error, WeightsmithError) or not isinstance(error, Exception):
        return False
    if status := status_of(error):
        return status in (408, 429) or status >= 500
    lasting = (FileNotFoundError, PermissionError, ssl.SSLCertVerificationError, NotImplementedError)
    return not (
        is_disk_error(error)
        or lacks_credentials(error)
        or isinstance(error, ValueError | TypeError | ImportError)
        or any(isinstance(cause, lasting) for cause in _causes(error))
    )


def asked_wait(error: BaseException) -> float:
    """The seconds that the server wants us to wait: by Retry-After, or by the Hub's RateLimit header."""
    for cause in _causes(error):
        response = getattr(cause, "response", cause)
        if isinstance(response, dict):
            headers = response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
        else:
            headers = getattr(response, "headers", None) or {}
        asked = headers.get("retry-after", "").strip()
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked):
            return float(asked)
        if date := parsedate_tz(asked):
            # By the server's clock where it tells it, since ours may be off.
            now = parsedate_tz(headers.get("date", ""))
            return max(mktime_tz(date) - (mktime_tz(now) if now else time.time()), 0)
        if used_up := re.search(r"\br=0; *t=([0-9]+)", headers.get("ratelimit", "")):
            return float(used_up[1])
    return 0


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
    if type(error).__name__ == "TooManyRedirects":
        return "the server redirects in a circle, as one may that wants a login"
    if type(error).__name__ == "ClientPayloadError":
        return "the connection broke before the end of the file"
    text = without_secrets(str(error), url).strip().partition("\n")[0].rstrip(".")
    return text[:_LONGEST_MESSAGE] or type(error).__name__


def download_error(
    error: Exception, url: str, shown: str, tries: int, longest_wait: float
) -> WeightsmithError:
    """The cause and the remedy, once the download of `shown` has been given up."""
    message = f"{shown} can't be downloaded: {describe_failure(error, url)}."
    if is_denied(error) or lacks_credentials(error):
        hint = _CREDENTIALS_HINTS.get(scheme_of(url), "Check the credentials.")
    elif not is_transient(error):
        return WeightsmithError(f"{message} Check the URL.")
    elif (seconds := asked_wait(error)) > longest_wait:
        hint = f"It asks to be tried again in {seconds / 60:.0f} minutes."
    else:
        hint = f"It was tried {tries} times; check the network."
    return InterruptedDownloadError(f"{message} {hint}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
