"""What a failed transfer means, whichever library reports it, and when it is tried again.

This is the one policy for downloads and for the shared cache.
"""

import errno
import re
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

import tenacity

from weightsmith.errors import WeightsmithError
from weightsmith.storage.remote.receipts import InterruptedDownloadError
from weightsmith.storage.urls import HTTP_SCHEMES, S3_SCHEMES, scheme_of, without_secrets

T = TypeVar("T")

_LOCAL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_PERMANENT_CAUSES = (FileNotFoundError, PermissionError, ssl.SSLCertVerificationError, NotImplementedError)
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


def with_retries(
    step: Callable[[], T],
    pauses: Sequence[float],
    longest_wait: float,
    on_retry: Callable[[BaseException, float], None] = lambda error, seconds: None,
) -> T:
    """Call `step`. After a transient error, try again after the next pause, or when the server says to.

    A server that asks for more than `longest_wait` seconds is given up at once: an earlier try would
    only be refused again.
    """
    usual_pause = tenacity.wait_chain(*map(tenacity.wait_fixed, pauses))

    def error_of(state: tenacity.RetryCallState) -> BaseException:
        assert state.outcome is not None
        error = state.outcome.exception()
        assert error is not None
        return error

    def should_retry(error: BaseException) -> bool:
        return _is_transient(error) and _requested_wait(error) <= longest_wait

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(should_retry),
        wait=lambda state: max(usual_pause(state), _requested_wait(error_of(state))),
        stop=tenacity.stop_after_attempt(len(pauses) + 1),
        before_sleep=lambda state: on_retry(error_of(state), state.upcoming_sleep),
        reraise=True,
    )
    return retrying(step)


def is_disk_error(error: BaseException) -> bool:
    """Whether the fault is this machine's disk, which is full or read-only, and not the transfer."""
    return isinstance(error, OSError) and error.errno in _LOCAL_DISK_ERRNOS


def describe_failure(error: BaseException, url: str) -> str:
    """A short phrase for why a transfer failed, which holds none of the URL's secrets."""
    status = _http_status(error)
    if _is_denied(error):
        if status:
            return f"access is denied (HTTP {status})"
        return "access is denied"
    if status == 404 or isinstance(error, FileNotFoundError):
        return "it is not there"
    if status:
        return f"the server answers with HTTP {status}"
    # These types are told by name, so that no client is imported for another's error.
    if any(type(cause).__name__.endswith("TimeoutError") for cause in _causes(error)):
        return "the server does not answer in time"
    if type(error).__name__ == "TooManyRedirects":
        return "the server redirects in a circle, as one may that wants a login"
    if type(error).__name__ == "ClientPayloadError":
        return "the connection broke before the end of the file"
    first_line = without_secrets(str(error), url).strip().partition("\n")[0].rstrip(".")
    return first_line[:_LONGEST_MESSAGE] or type(error).__name__


def download_error(
    error: Exception, url: str, shown: str, tries: int, longest_wait: float
) -> WeightsmithError:
    """The error with the cause and the remedy, once the download of `shown` has been given up."""
    message = f"{shown} can't be downloaded: {describe_failure(error, url)}."
    if _is_denied(error) or _lacks_credentials(error):
        hint = _CREDENTIALS_HINTS.get(scheme_of(url), "Check the credentials.")
    elif not _is_transient(error):
        return WeightsmithError(f"{message} Check the URL.")
    elif (seconds := _requested_wait(error)) > longest_wait:
        hint = f"It asks to be tried again in {seconds / 60:.0f} minutes."
    else:
        hint = f"It was tried {tries} times; check the network."
    return InterruptedDownloadError(f"{message} {hint}")


def _is_transient(error: BaseException) -> bool:
    """Whether another try may help."""
    if isinstance(error, WeightsmithError) or not isinstance(error, Exception):
        return False
    if status := _http_status(error):
        return status in (408, 429) or status >= 500
    return not (
        is_disk_error(error)
        or _lacks_credentials(error)
        or isinstance(error, ValueError | TypeError | ImportError)
        or any(isinstance(cause, _PERMANENT_CAUSES) for cause in _causes(error))
    )


def _is_denied(error: BaseException) -> bool:
    return _http_status(error) in (401, 403) or isinstance(error, PermissionError)


def _lacks_credentials(error: BaseException) -> bool:
    return any(
        kind.__name__ in _CREDENTIAL_ERRORS for cause in _causes(error) for kind in type(cause).__mro__
    )


def _http_status(error: BaseException) -> int | None:
    """The status of a refusal in an error of aiohttp, httpx or botocore."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(cause, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int) and status >= 400:
            return status
    return None


def _http_headers(error: BaseException) -> Any:
    """The response's headers in an error of aiohttp, httpx or botocore. Empty for any other."""
    response = getattr(error, "response", error)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    return getattr(response, "headers", None) or {}


def _requested_wait(error: BaseException) -> float:
    """The seconds that the server wants us to wait: by Retry-After, or by the Hub's RateLimit header."""
    for cause in _causes(error):
        headers = _http_headers(cause)
        retry_after = headers.get("retry-after", "").strip()
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
            return float(retry_after)
        if date := parsedate_tz(retry_after):
            return max(mktime_tz(date) - _server_time(headers), 0)
        if exhausted := re.search(r"\br=0; *t=([0-9]+)", headers.get("ratelimit", "")):
            return float(exhausted[1])
    return 0


def _server_time(headers: Any) -> float:
    """The time by the server's clock if it tells it, since ours may be off."""
    if date := parsedate_tz(headers.get("date", "")):
        return mktime_tz(date)
    return time.time()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, its cause, and so on."""
    while error is not None:
        yield error
        error = error.__cause__
