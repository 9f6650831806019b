import threading

import numpy as np
import pytest

from weightsmith.errors import WeightsmithError
from weightsmith.models.read_ahead import reading_ahead
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import CHUNK, ArrayTensor, StreamTensor
from weightsmith.tensors.weights import Weights

VALUES = np.arange(3 * CHUNK, dtype=np.float32).reshape(3, -1)


def streamed(pieces):
    return StreamTensor(DTYPES["float32"], VALUES.shape, pieces)


def test_a_tensor_is_read_unasked_and_only_once():
    reads, is_read = [], threading.Event()

    def pieces():
        reads.append(threading.current_thread())
        yield VALUES.reshape(-1)
        is_read.set()

    with reading_ahead(Weights({"a": streamed(pieces)})) as weights:
        assert is_read.wait(60)
        assert np.array_equal(weights["a"].array(), VALUES)
    assert len(reads) == 1 and reads[0] is not threading.current_thread()


def test_the_weights_stay_the_same_after_the_block():
    large, small = ArrayTensor(VALUES), ArrayTensor(VALUES[0, :4])
    given = Weights({"a": large, "small": small, "tied": large}, {"": {"version": 2}}, {"extra": 1})
    with reading_ahead(given) as weights:
        weights["a"].array()[:] = 0
    assert list(weights) == list(given) and weights["a"] is weights["tied"]
    assert (weights.metadata, weights.extras) == (given.metadata, given.extras)
    assert all(np.array_equal(weights[name].array(), given[name].array()) for name in given)


def test_a_damaged_tensor_fails_whoever_asks_for_it():
    has_failed = threading.Event()

    def pieces():
        yield VALUES[0]
        has_failed.set()
        raise WeightsmithError("it is cut short")

    with reading_ahead(Weights({"a": streamed(pieces)})) as weights:
        assert has_failed.wait(60)
        with pytest.raises(WeightsmithError, match="cut short"):
            weights["a"].array()
