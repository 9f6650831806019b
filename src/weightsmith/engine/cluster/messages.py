"""What doit's process and a Dask worker say to each other. Files go through the shared store."""

from collections.abc import Callable
from pathlib import PurePath

import msgspec

from weightsmith.engine.entry import OutputFile
from weightsmith.engine.facts import Facts
from weightsmith.engine.run.execute import JobOutput, JobRequest

# The scheduler's topic for (a parcel's id, its stage).
PROGRESS_TOPIC = "weightsmith"
SITE = "$SITE"


class Shipped(msgspec.Struct, frozen=True):
    # Its path is the file's site path: see `site_path_of`.
    file: OutputFile
    # Its name in the shared store.
    name: str


class Parcel(msgspec.Struct, frozen=True):
    """A request whose paths are site paths, and all that it takes to lay those out on another machine."""

    id: str
    request: JobRequest
    store: str
    files: list[Shipped]
    # One file that holds all the model's code, as a list of (site path, content).
    code: Shipped | None
    # Digests of what the job finds on the worker's own disk: files at absolute paths, and programs.
    in_place: dict[str, str]
    implied: dict[str, str]
    # Parcels with the same key can share a scratch project, and with it the loaded model.
    site: str
    # Places for empty folders, and a digest of what travels because a job was seen to look for it.
    folders: list[str]
    extras: str
    # Set after a file was found corrupt: nothing that the store holds counts as sent.
    overwrite: bool = False


class Built(msgspec.Struct, tag=True):
    # In its facts, an absolute path into the scratch project is named as SITE/ and its site path.
    output: JobOutput
    files: list[OutputFile]


class Failed(msgspec.Struct, tag=True):
    message: str
    found: Facts = {}


class Unfit(msgspec.Struct, tag=True):
    """This worker can't give the bytes of a local build. Another may."""

    reason: str


class Lost(msgspec.Struct, tag=True):
    """The job was told to end from outside, as all of a node's processes are when its time is up."""


class Corrupt(msgspec.Struct, tag=True):
    site_path: str


class Reply(msgspec.Struct):
    worker: str
    result: Built | Failed | Unfit | Corrupt | Lost
    log: str = ""


def site_path_of(path: PurePath) -> str:
    """An absolute path as a relative one. A worker mirrors the paths, so that `../shared` works there."""
    return "/".join([*(["".join(filter(str.isalnum, path.drive))] if path.drive else []), *path.parts[1:]])


def moved(request: JobRequest, move: Callable[[str], str]) -> JobRequest:
    """The request with `move` applied to each of its absolute paths."""
    return msgspec.structs.replace(
        request,
        root=move(request.root),
        import_roots=tuple(
            move(each) if PurePath(each).is_absolute() else each for each in request.import_roots
        ),
        caches={name: move(folder) for name, folder in request.caches.items()},
        staging=move(request.staging),
        locations={path: move(local) for path, local in request.locations.items()},
        parent=(move(request.parent[0]), request.parent[1]) if request.parent else None,
    )
