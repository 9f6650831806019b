"""Public checkpoints, in the folder that WEIGHTSMITH_REAL_CHECKPOINTS names.

Its expected.json maps each file, place and unwrapped name to a dtype, a shape and the start of a SHA-256.
"""

import hashlib
import json
import os
from pathlib import Path

import pytest

from tests.checkpoints.oracle import refusal
from weightsmith.checkpoints.find import find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.transforms.rename import rename, unwrapping_for

FOLDER = os.environ.get("WEIGHTSMITH_REAL_CHECKPOINTS")
LISTING = Path(FOLDER or "", "expected.json")
EXPECTED = json.loads(LISTING.read_text()) if FOLDER and LISTING.exists() else {}


@pytest.mark.parametrize("name", EXPECTED)
def test_exactly_the_expected_tensors(name):
    checkpoint, places = open_checkpoint(Path(FOLDER, name)), EXPECTED[name]
    if len(places) > 1:
        assert all(f"'{place}'" in refusal(checkpoint.path) for place in places)
    for place, expected in places.items():
        found, weights = find_weights(checkpoint, place if len(places) > 1 else None)
        described = {
            key: f"{tensor!r} {hashlib.sha256(tensor.array().tobytes()).hexdigest()[:16]}"
            for key, tensor in rename(weights, unwrapping_for(weights)).items()
        }
        assert (found, list(described.items())) == (place, list(expected.items()))
