import contextlib
import time

import pytest

from weightsmith.threads import in_background


@pytest.mark.parametrize("fails", [False, True])
def test_the_work_is_told_to_end_and_is_waited_for(fails):
    told = []

    def work(finished):
        was_set = finished.wait(60)
        time.sleep(0.05)
        told.append(was_set)

    with contextlib.suppress(KeyError), in_background(work):
        if fails:
            raise KeyError
    assert told == [True]
