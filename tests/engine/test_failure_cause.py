import signal

import pytest

from weightsmith.engine.run.messages import failure_cause
from weightsmith.errors import WeightsmithError
from weightsmith.processes import ProcessError


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ProcessError("stopped", -signal.SIGTERM), "terminated"),
        (ProcessError("crashed", -signal.SIGABRT), "other"),
        (ProcessError("failed", 1), "missing_input"),
        (FileNotFoundError(), "missing_input"),
        (ModuleNotFoundError(), "missing_input"),
        (ValueError("its helper was killed by SIGTERM: No such file"), "other"),
    ],
)
def test_the_type_of_an_error_decides_even_when_it_is_reworded(error, cause):
    assert failure_cause(error) == cause
    with pytest.raises(WeightsmithError) as raised:
        try:
            raise error
        except Exception:
            raise WeightsmithError("in other words") from None
    assert failure_cause(raised.value) == cause
