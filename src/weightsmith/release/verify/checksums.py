"""SHA256SUMS, as GNU's sha256sum writes and reads it."""

import re
from collections.abc import Mapping

from weightsmith.storage.paths import stays_inside

_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"}
_UNESCAPES = {escaped: plain for plain, escaped in _ESCAPES.items()}
_LINE = re.compile(r"^(\\?)([0-9a-f]{64}) [ *](.+?)\r?$", re.MULTILINE)


def checksums_bytes(digests: Mapping[str, str]) -> bytes:
    lines = []
    for name in sorted(digests):
        escaped = name.translate(str.maketrans(_ESCAPES))
        # A leading backslash says that the name has escapes.
        lines.append(("\\" if escaped != name else "") + f"{digests[name]}  {escaped}\n")
    return "".join(lines).encode(errors="surrogateescape")


def parse_checksums(content: bytes) -> dict[str, str]:
    """The digests by name, from the lines that are well formed and stay inside the folder."""
    digests = {}
    for is_escaped, digest, name in _LINE.findall(content.decode(errors="surrogateescape")):
        plain = re.sub(r"\\[\\nr]", lambda match: _UNESCAPES[match[0]], name) if is_escaped else name
        if stays_inside(plain):
            digests[plain] = digest
    return digests
