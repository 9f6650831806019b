"""Text as YAML, for recipes that are written line by line."""

import json
import re

from weightsmith.checkpoints.references import literal
from weightsmith.schema.scalars import plain_scalar
from weightsmith.text import escape_controls


def quoted(text: str) -> str:
    """`text` as a YAML value that reads back the same, in quotes only if it needs them."""
    if re.fullmatch(r"[\w/][\w./@=-]*", text) and plain_scalar(text) == text:
        return text
    # Names come from the checkpoint. YAML has more line breaks than JSON escapes, and one could add keys.
    return escape_controls(json.dumps(literal(text), ensure_ascii=False))
