"""Writing an artifact part by part, so that the part of a component that hasn't changed is kept.

A part is one component's weights, or one of its graphs. The engine offers the earlier parts whose component
has the same facts. The job then adds what only the loaded model can tell, as the part's condition.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.findings import Finding
from weightsmith.storage.paths import files_under
from weightsmith.storage.sharing import share_file
from weightsmith.storage.store import copy_file


class Part(msgspec.Struct, frozen=True):
    """What writing one part has given."""

    component: str
    # A digest of what decides its bytes besides its component's facts, such as a graph's inputs.
    condition: str
    # Relative to the artifact's folder.
    files: list[str]
    details: dict[str, Any]
    findings: list[Finding]
    # The digest of its component's facts, which the engine adds. Empty if it can't be kept.
    key: str = ""


@dataclass
class Parts:
    """The parts of one job's artifact, by name."""

    # Those that may be kept, and the published folder that has their files.
    earlier: Mapping[str, Part] = field(default_factory=dict)
    published: Path = Path()
    done: dict[str, Part] = field(default_factory=dict)
    # The names of those among `done` that were not written again.
    kept: list[str] = field(default_factory=list)

    def write(
        self,
        name: str,
        component: str,
        condition: str,
        write: Callable[[], dict[str, Any]],
        folder: Path,
        findings: list[Finding],
        may_link: bool,
    ) -> dict[str, Any]:
        """Put a part's files into the artifact's `folder`, and return its details.

        `write` reports to `findings`, and so does a kept part again. Some runtimes refuse a file that has a
        second name, so only with `may_link` does a large file become a hard link.
        """
        part = self.earlier.get(name)
        if part and part.condition == condition:
            for file in part.files:
                if not (may_link and share_file(self.published / file, folder / file, even_if_linked=True)):
                    copy_file(self.published / file, folder / file)
            self.kept.append(name)
            findings += part.findings
        else:
            before, reported = set(files_under(folder)), len(findings)
            details = write()
            files = [file for file in files_under(folder) if file not in before]
            part = Part(component, condition, files, details, findings[reported:])
        self.done[name] = part
        return part.details

    @property
    def kept_files(self) -> list[str]:
        return [file for name in self.kept for file in self.done[name].files]
