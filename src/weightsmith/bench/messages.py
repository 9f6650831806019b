"""What a command asks of its measuring process, and what it is told."""

from typing import Any

import msgspec

from weightsmith.bench.timings import Timing
from weightsmith.engine.run.execute import JobRequest
from weightsmith.engine.run.messages import Failed, Progress
from weightsmith.formats.search_space import Goal
from weightsmith.schema.job import Job

NO_SAMPLES = (
    "tune needs real samples: on noise, it would find what suits noise. Give the recipe `samples`, "
    "or `data` for its inputs. It takes two at least, and a few hundred to hold a budget of 1%."
)


class BenchRequest(msgspec.Struct, tag=True):
    # One recipe's built artifacts. Each has its details, and its folder as `staging`.
    artifacts: list[JobRequest]
    threads: int | None


class TuneRequest(msgspec.Struct, tag=True):
    # The artifact as the recipe has it.
    job: Job
    # The same without the keys that are searched, built.
    plain: JobRequest
    candidate: "Candidate"
    goal: Goal
    seconds: float
    strict: bool


class Candidate(msgspec.Struct, frozen=True, tag=True):
    # Those of the artifact's keys that differ from the recipe's. A nested key has dots.
    changes: dict[str, Any]
    label: str
    size: int | None
    median_ms: float | None
    # On the samples that the search never saw if it is `confirmed`, and else on those that it did.
    checks: dict[str, Any]
    passes: bool
    confirmed: bool = False
    reason: str = ""

    @property
    def error(self) -> float | None:
        error: float | None = self.checks.get("outputs", {}).get("error")
        return error


class Note(msgspec.Struct, tag=True):
    text: str


class Finished(msgspec.Struct, tag=True):
    pass


Request = BenchRequest | TuneRequest
Reply = Progress | Timing | Candidate | Note | Failed | Finished
