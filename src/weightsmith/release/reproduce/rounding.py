"""Telling another CPU's rounding from a real difference, in the few files that hold computed activations."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from weightsmith.formats.registry import viewer_of

# Relative L2. Kernels for different CPUs agree to about 1e-6, and this is also float32's default check.
TOLERANCE = 1e-4


def rounding_only(manifest: Mapping[str, Any], changed: Sequence[str], old: Path, new: Path) -> str | None:
    """Words on how the `changed` files differ, if that is no more than what a CPU's rounding explains.

    `manifest` is the artifact's, and the files are relative to the folders `old` and `new`.
    """
    found = viewer_of(manifest["format"]).rounding(manifest, changed, old, new)
    if found is None or not found[1] <= TOLERANCE:
        return None
    return "{} differ in their last bits (relative L2 up to {:.1g})".format(*found)
