"""A graph's inputs and outputs as a small file, for a runtime whose own file doesn't name them."""

import json
from collections.abc import Sequence

from weightsmith.models.ports import Port

SIGNATURE_FILE = "signature.json"


def write_signature(inputs: Sequence[Port], outputs: Sequence[Port]) -> str:
    sides = {"inputs": inputs, "outputs": outputs}
    return json.dumps({"version": 1} | {side: [p.as_data() for p in ports] for side, ports in sides.items()})


def read_signature(text: bytes) -> dict[str, list[str]]:
    """A line for each input and output, as `inspect` shows them."""
    data = json.loads(text)
    return {side: [str(Port(**port)) for port in data[side]] for side in ("inputs", "outputs")}
