"""The requests of `bench` and `tune`, and the replies of their worker."""

from typing import Any

import msgspec

from weightsmith.bench.timings import Timing
from weightsmith.engine.run.execute import JobRequest
from weightsmith.formats.search_space import Goal
from weightsmith.schema.job import Job

NO_SAMPLES = (
    "tune needs real samples: on noise or on made-up ones, it would find what suits those. Give the "
    "recipe `samples`, or `data` for its inputs. It takes two at least, and a few hundred to hold a budget "
    "of 1%."
)


class Candidate(msgspec.Struct, frozen=True, tag=True):
    """One set of options that `tune` has tried, and how it did."""

    # Those of the artifact's keys that differ from the recipe's. A nested key has dots.
    changes: dict[str, Any]
    label: str
    size: int | None
    median_ms: float | None
    # On the samples that the search never saw if it is `confirmed`, and else on those that it did.
    checks: dict[str, Any]
    passes: bool
    confirmed: bool = False
    # Why it doesn't pass.
    reason: str = ""

    @property
    def error(self) -> float | None:
        """How far its outputs are from the source model's, if they were compared."""
        error: float | None = self.checks.get("outputs", {}).get("error")
        return error


class Note(msgspec.Struct, tag=True):
    """A remark for the user, such as why an artifact is not timed."""

    text: str


class Finished(msgspec.Struct, tag=True):
    """The last reply to a request that has succeeded."""


class BenchRequest(msgspec.Struct, tag=True):
    """Time one recipe's artifacts."""

    # The built artifacts. Each has its details, and its folder as `staging`.
    artifacts: list[JobRequest]
    # None stands for the recipe's own number.
    threads: int | None

    @property
    def first_job(self) -> JobRequest:
        """The job whose project, log and environment the worker gets."""
        return self.artifacts[0]

    @property
    def model_threads(self) -> int:
        """How many threads the worker runs models on."""
        return self.threads or self.first_job.plan.job.spec.threads


class TuneRequest(msgspec.Struct, tag=True):
    """Search one artifact's options."""

    # The artifact as the recipe has it.
    job: Job
    # The same artifact without the keys that are searched, built, and how that one did.
    plain: JobRequest
    candidate: Candidate
    goal: Goal
    seconds: float
    strict: bool

    @property
    def first_job(self) -> JobRequest:
        """The job whose project, log and environment the worker gets."""
        return self.plain

    @property
    def model_threads(self) -> int:
        """How many threads the worker runs models on."""
        return self.plain.plan.job.spec.threads


Request = BenchRequest | TuneRequest
# Besides progress and failure, which every worker reports.
Reply = Timing | Candidate | Note | Finished
