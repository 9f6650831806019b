"""The command's side of `weightsmith tune`: it builds the plain artifact and collects the candidates.

The plain artifact is the one without any of the options that are searched. The search itself runs in the
measuring process: see search.py.
"""

import contextlib
import time
from collections.abc import Generator, Sequence
from typing import Any

from msgspec.structs import replace

from weightsmith.bench.candidates import changes, overrides, within_size
from weightsmith.bench.messages import NO_SAMPLES, Candidate, Note, TuneRequest
from weightsmith.bench.process import built_request, run_in_worker, timing_lock
from weightsmith.engine.activity import Activity
from weightsmith.engine.builder import Builder
from weightsmith.engine.cleanup import TUNE_FOLDER
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.project.scratch import ScratchProject
from weightsmith.engine.results import CheckFailedError, ShownResult
from weightsmith.errors import WeightsmithError
from weightsmith.findings import warnings_in
from weightsmith.formats.base import Format
from weightsmith.formats.registry import format_of
from weightsmith.formats.search_space import Goal, SearchSpace
from weightsmith.schema.job import Job
from weightsmith.storage.ownership import discard


def tune(
    project: Project, plan: Plan, goal: Goal, deadline: float, activity: Activity
) -> Generator[Candidate | Note]:
    """Search the artifact's options, and yield each candidate as it is measured.

    Call it with the project's lock held. A candidate may be yielded again, with more figures.
    """
    job = plan.job
    format_ = format_of(job)
    check = format_.options.check
    strict = project.settings.project.strict
    space = _search_space(format_, plan, goal)
    _refuse_base_of_variant(project, job, space)

    plain = Candidate(changes(job.options, space.plain), space.label({}), None, None, {}, False)
    scratch = _scratch_project(project, job, plain)
    discard(scratch.artifacts_dir)
    try:
        plans = scratch.select([plan.task])
        built = _build(scratch, plans, activity)
        if built.result.outcome == "failed":
            yield replace(plain, reason=built.result.reason.removeprefix(CheckFailedError.PREFIX))
            return
        outputs = built.checks.get("outputs", {})
        has_real_samples = outputs.get("real") and not outputs.get("synthetic")
        if not (has_real_samples or check.metric):
            raise WeightsmithError(NO_SAMPLES)
        plain = replace(plain, size=built.size, checks=built.checks, passes=True)
        if strict and warnings_in(built.checks):
            plain = replace(plain, passes=False, reason="under project.strict, its warnings fail the build")
        yield within_size(plain, check.max_size)

        files = built_request(scratch, plans[-1], activity, "tune")
        with contextlib.ExitStack() as stack:
            if goal == "latency":
                stack.enter_context(timing_lock())
            request = TuneRequest(job, files, plain, goal, deadline - time.monotonic(), strict)
            received = stack.enter_context(
                contextlib.closing(run_in_worker(scratch, request, activity, deadline))
            )
            for reply in received:
                if isinstance(reply, Candidate | Note):
                    yield reply
    finally:
        discard(scratch.artifacts_dir)


def _scratch_project(project: Project, job: Job, plain: Candidate) -> Project:
    """A project in which `job` is the plain artifact. It shares the real project's cache.

    The search starts from that artifact even if it is too large or has warnings, so neither fails its build.
    """
    settings = replace(project.settings.project, artifacts_dir=TUNE_FOLDER, strict=False)
    unlimited = replace(plain, changes=plain.changes | {"check.max_size": None})
    return ScratchProject(project, settings, overrides(job, unlimited))


def _search_space(format_: Format[Any], plan: Plan, goal: Goal) -> SearchSpace:
    """The format's search space. Raises if the artifact can't be tuned for this goal."""
    space = format_.search_space()
    check = format_.options.check
    spec = plan.job.spec
    if space is None:
        raise WeightsmithError(f"{plan.task} is of format {plan.job.format}, which has no options to search")
    if goal not in space.goals:
        raise WeightsmithError(f"the options of format {plan.job.format} don't change its {goal}")
    if not (plan.compares and (spec.runnable or spec.kind)):
        raise WeightsmithError(
            "tune compares outputs on real samples, so the recipe needs `model` and `inputs`, or a `kind`"
        )
    has_data = any(tensor.data for graph in spec.by_graph().values() for tensor in graph.tensors.values())
    if not (has_data or spec.kind or check.metric):
        raise WeightsmithError(NO_SAMPLES)
    if not check.bounds_outputs:
        raise WeightsmithError(
            f"{plan.task} has no budget to search within. Give it a `check` with top1, cosine, "
            "tolerance, accuracy_drop or a metric, such as `check: {top1: 0.99}`."
        )
    return space


def _refuse_base_of_variant(project: Project, job: Job, space: SearchSpace) -> None:
    """Raise if another artifact is made from `job` and sets the searched keys: it needs `job` as it is."""
    siblings = [plan.job for recipe in project.recipes_named(job.recipe) for plan in recipe.plans.values()]
    for other in siblings:
        is_variant = other.parent and other.parent.task == job.task and other.format == job.format
        if is_variant and changes(other.options, space.plain):
            raise WeightsmithError(
                f"{other.task} is made from {job.task}, and needs it at full precision. Add an artifact "
                f"with `from: {job.name}` and the same check, and tune that."
            )


def _build(project: Project, plans: Sequence[Plan], activity: Activity) -> ShownResult:
    """Build the plans, and return the last one's result. Any failure but that one's check is raised."""
    jobs = [plan.job for plan in plans]
    with contextlib.closing(Builder(project)) as builder:
        for plan in plans:
            built = builder.build(plan, activity, jobs)
            is_verdict = plan is plans[-1] and built.failed_its_check
            if built.result.outcome == "failed" and not is_verdict:
                raise WeightsmithError(f"{plan.task} can't be built: {built.result.reason}")
    return built
