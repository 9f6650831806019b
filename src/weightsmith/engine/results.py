"""What became of one artifact."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Outcome = Literal["built", "restored", "fresh", "failed"]


@dataclass(frozen=True)
class Result:
    task: str
    outcome: Outcome
    # Why it was built or restored; for a failure, the message.
    reason: str
    files: tuple[Path, ...] = ()
    manifest: Path | None = None


@dataclass(frozen=True)
class ShownResult:
    """A result, with what the terminal says about it."""

    result: Result
    # Its files were left alone, and its checks ran again.
    rechecked: bool = False
    size: int = 0
    source_size: int | None = None
    checks: dict[str, Any] = field(default_factory=dict)
    summary: str = ""
    seconds: float = 0.0
    warnings: tuple[str, ...] = ()
