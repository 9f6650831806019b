"""Remembering why an artifact has failed, so that the report can show that without building it again.

A failure is kept with the facts that it came about under, and stands while they hold. The checkpoint counts
by its stamps, since hashing it would hold up the error's message. Only a failure of the job itself is kept:
one that comes earlier, as in a download, costs little to repeat.
"""

import errno
import os
import re

from weightsmith.engine.activity import Activity
from weightsmith.engine.inputs import JobInputs
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.records import Failure
from weightsmith.engine.staleness.context import BuildContext
from weightsmith.engine.staleness.dependencies import Dependencies
from weightsmith.engine.staleness.tracked import TrackedFacts
from weightsmith.errors import WeightsmithError
from weightsmith.storage.digests import digest_json
from weightsmith.storage.libraries import installed_versions
from weightsmith.storage.secrets import Secrets
from weightsmith.tracking.facts import Facts

_MACHINE_ERRORS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.ESTALE, errno.EACCES),
    *(errno.EPERM, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.EBUSY, errno.EPIPE),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENOENT),
)
# How the system, libraries and programs word trouble with the disk, the memory, the GPU or the network,
# or a missing program. Their errors reach us as text from other processes.
# A wrong match only costs another try.
_MACHINE_PHRASES = (
    *(re.escape(os.strerror(number)) for number in _MACHINE_ERRORS),
    r"(out ?of|enough|max_) ?memory|MemoryError|allocate|bad_alloc|SIGKILL|\bkilled\b|\bCUDA\b",
    r"connection ?(refused|reset|aborted|closed|lost|error)|(lost|no) connection|connect to|disconnected",
    r"timed out|timeout ?(error|expired)|name resolution|service not known|resolve host|HTTP ?Error|urlopen",
    r": (command )?not found",
)


def blames_the_machine(message: str) -> bool:
    """Whether a failure may pass although none of the job's inputs changes."""
    return any(re.search(phrase, message, re.IGNORECASE) for phrase in _MACHINE_PHRASES)


def describe_failure(
    context: BuildContext, inputs: JobInputs, dependencies: Dependencies, found: Facts, reason: str
) -> Failure | None:
    """The failure of a job that was seen to use `found`. None if it is not to be kept."""
    tracked = TrackedFacts(inputs)
    # Each argument of a failed command is among the paths that it may have missed, secrets included.
    secrets = Secrets(inputs.plan.job)
    if tracked.untracked(found) or any(secrets.hide(key) != key for key in found):
        return None
    found = tracked.from_worker(found, self_updating=())
    declared = _declared_facts(inputs, dependencies)
    return Failure(_key(context, inputs.plan), declared, found, reason, tracked.paths(found))


def standing_failure(context: BuildContext, plan: Plan, activity: Activity) -> Failure | None:
    """The artifact's last failure, if nothing that it depends on has changed since."""
    failure = context.records.failure(plan)
    if failure is None or failure.key != _key(context, plan):
        return None
    try:
        inputs = context.inputs_of(plan, activity)
        if _declared_facts(inputs, Dependencies(inputs)) != failure.declared:
            return None
        if not TrackedFacts(inputs).still_hold(failure.found):
            return None
    except (WeightsmithError, OSError):
        # The inputs could be opened when it failed, so something has changed.
        return None
    return failure


def _key(context: BuildContext, plan: Plan) -> str:
    """Covers the plan, the settings that can fail a job, and all packages, as one may have been missing."""
    settings = context.project.settings.project
    limits = [settings.strict, settings.max_memory, settings.cluster.address]
    return digest_json([context.records.key(plan), limits, installed_versions()])


def _declared_facts(inputs: JobInputs, dependencies: Dependencies) -> str:
    facts = [dependencies.build_facts_without_tensors(), dependencies.check_facts_without_tensors()]
    return digest_json([sorted(group.items()) for group in (*facts, inputs.source_stamps())])
