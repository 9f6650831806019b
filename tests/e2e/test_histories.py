import pytest

from tests.e2e.histories import History


@pytest.mark.slow
def test_a_random_history_ends_each_step_as_a_clean_build_would(tmp_path):
    counts = History(tmp_path, seed=1).run(steps=16, kills=4)
    assert counts["artifacts built"] > 6 and counts["artifacts restored"] > 0
    assert counts["SIGKILL"] + counts["SIGINT"] + counts["SIGTERM"] > 0
