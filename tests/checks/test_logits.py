"""The running sums over logits equal what torch computes on all of them at once."""

import pytest
import torch
from torch.nn import functional

from weightsmith.checks.logits import LogitsMeasure
from weightsmith.errors import CheckError


def test_the_figures_are_those_of_all_prompts_together():
    generator = torch.Generator().manual_seed(0)
    expected = torch.randn(45, 7, generator=generator, dtype=torch.float64)
    actual = expected + 0.5 * torch.randn(45, 7, generator=generator)
    measure = LogitsMeasure()
    measure.add(actual[:40], expected[:40])
    measure.add(actual[40:], expected[40:])
    measured = measure.measurements(samples=2, runtime="test")

    divergence = functional.kl_div(actual.log_softmax(1), expected.softmax(1), reduction="batchmean")
    assert measured.divergence.mean() == pytest.approx(float(divergence))
    assert measured.error() == pytest.approx(float((actual - expected).norm() / expected.norm()))
    assert measured.agreement() == int((actual.argmax(1) == expected.argmax(1)).sum()) / 45 < 1


@pytest.mark.parametrize("actual", [torch.full((2, 3), torch.nan), torch.ones(1, 3)])
def test_logits_that_cannot_be_compared_fail(actual):
    with pytest.raises(CheckError, match="its logits hold NaN or infinities, or are not one for each token"):
        LogitsMeasure().add(actual, torch.ones(2, 3))
