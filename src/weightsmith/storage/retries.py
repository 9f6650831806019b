"""When a failed transfer is tried again: the one policy for downloads and the shared cache."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import tenacity

from weightsmith.storage.transfers import asked_wait, is_transient

T = TypeVar("T")


def with_retries(
    step: Callable[[], T],
    pauses: Sequence[float],
    longest_wait: float,
    on_retry: Callable[[BaseException, float], None] = lambda error, seconds: None,
) -> T:
    """Try once more after each pause, or after the time that the server asks for.

    A server that asks for more than `longest_wait` seconds is given up at once: an earlier try would
    only be refused again.
    """

    def error_of(state: tenacity.RetryCallState) -> BaseException:
        error = state.outcome.exception() if state.outcome else None
        assert error is not None
        return error

    usual = tenacity.wait_chain(*map(tenacity.wait_fixed, pauses))
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: is_transient(error) and asked_wait(error) <= longest_wait
        ),
        wait=lambda state: max(usual(state), asked_wait(error_of(state))),
        stop=tenacity.stop_after_attempt(len(pauses) + 1),
        before_sleep=lambda state: on_retry(error_of(state), state.upcoming_sleep),
        reraise=True,
    )(step)
