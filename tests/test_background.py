import contextlib
import threading
import time

import pytest

from weightsmith.background import in_background


@pytest.mark.parametrize(("fails", "wait_after_error"), [(False, False), (False, True), (True, True)])
def test_the_work_is_told_to_end_and_is_waited_for(fails, wait_after_error):
    told = []

    def work(finished):
        was_set = finished.wait(60)
        time.sleep(0.05)
        told.append(was_set)

    with contextlib.suppress(KeyError), in_background(work, wait_after_error):
        if fails:
            raise KeyError
    assert told == [True]


def test_an_error_need_not_wait_for_work_that_is_busy():
    released, ended = threading.Event(), threading.Event()

    def work(_):
        released.wait(60)
        ended.set()

    with pytest.raises(KeyboardInterrupt), in_background(work, wait_after_error=False):
        raise KeyboardInterrupt
    assert not ended.is_set()
    released.set()
