"""The messages between doit's process and a Dask worker. Files go through the shared store instead.

A worker mirrors this machine's folders inside its sandbox, so that a path like `../shared` works there. A
*mirror path* is an absolute path of this machine, written relative to the top of that mirror.
"""

from collections.abc import Callable
from pathlib import PurePath

import msgspec

from weightsmith.engine.entry import OutputFile
from weightsmith.engine.run.execute import JobOutput, JobRequest
from weightsmith.engine.run.messages import FailureCause
from weightsmith.tracking.facts import Facts

# The scheduler's topic for (a parcel's id, its stage).
PROGRESS_TOPIC = "weightsmith"
# In the facts of a reply, this stands for the top of the worker's mirror.
MIRROR = "$MIRROR"


class ShippedFile(msgspec.Struct, frozen=True):
    """An input that the worker fetches from the shared store."""

    # Its `path` is a mirror path.
    file: OutputFile
    # Its name in the shared store.
    name: str


class Parcel(msgspec.Struct, frozen=True):
    """A request whose paths are mirror paths, and all that it takes to lay those out on another machine."""

    id: str
    request: JobRequest
    store: str
    files: list[ShippedFile]
    # One file that holds all the model's code, as a list of (mirror path, content).
    code: ShippedFile | None
    # Digests of what the job must find on the worker's own disk: files at absolute paths, and the files that
    # the format implies, such as programs.
    absolute_files: dict[str, str]
    implied_files: dict[str, str]
    # Parcels with the same key can share a sandbox, and with it the loaded model.
    sandbox_key: str
    # The mirror paths of folders to make, even if they stay empty.
    folders: list[str]
    # A digest of the names of the extra inputs. When it changes, the worker loads the model again.
    extras_digest: str
    # Set after a file was found corrupt: every file is uploaded, even if the store seems to hold it.
    overwrite: bool = False


class Built(msgspec.Struct, tag=True):
    """The job succeeded, and its files are in the shared store."""

    # In its facts, an absolute path into the sandbox is written as MIRROR/ and its mirror path.
    output: JobOutput
    files: list[OutputFile]


class RemoteFailure(msgspec.Struct, tag=True):
    """The job failed. `found` is what it had read, or looked for, by then."""

    message: str
    found: Facts
    cause: FailureCause


class Unfit(msgspec.Struct, tag=True):
    """This worker can't give the bytes of a local build. Another may."""

    reason: str


class Lost(msgspec.Struct, tag=True):
    """The job was told to end from outside, as all of a node's processes are when its time is up."""


class Corrupt(msgspec.Struct, tag=True):
    """An input came out of the shared store with the wrong digest, or not at all."""

    mirror_path: str


RemoteResult = Built | RemoteFailure | Unfit | Corrupt | Lost


class ClusterReply(msgspec.Struct):
    """A Dask worker's answer to a parcel, with its address and the end of the job's log."""

    worker: str
    result: RemoteResult
    log: str = ""


def mirror_path_of(path: PurePath) -> str:
    """An absolute path as a relative one. A Windows drive becomes the first folder."""
    parts = list(path.parts[1:])
    if path.drive:
        parts.insert(0, "".join(filter(str.isalnum, path.drive)))
    return "/".join(parts)


def map_paths(request: JobRequest, convert: Callable[[str], str]) -> JobRequest:
    """A copy of the request with `convert` applied to each of its absolute paths."""
    import_roots = []
    for folder in request.import_roots:
        if PurePath(folder).is_absolute():
            import_roots.append(convert(folder))
        else:
            import_roots.append(folder)
    parent = None
    if request.parent:
        parent = msgspec.structs.replace(request.parent, path=convert(request.parent.path))
    return msgspec.structs.replace(
        request,
        root=convert(request.root),
        import_roots=tuple(import_roots),
        caches={variable: convert(folder) for variable, folder in request.caches.items()},
        staging=convert(request.staging),
        locations={path: convert(local) for path, local in request.locations.items()},
        parent=parent,
    )
