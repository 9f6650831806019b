"""Arguments that are a path or a URL, for commands that only read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from weightsmith.engine.activity import Activity
from weightsmith.storage.urls import public_url


@contextmanager
def located(argument: str, activity: Activity) -> Iterator[tuple[Path, str]]:
    """The local file or folder, and what a report calls it. A download lasts for the block."""
    # Not is_url: importing the schema would add a third to the time of `inspect`.
    if "://" not in argument:
        yield Path(argument), str(Path(argument))
        return
    # Only here, because the engine takes as long to import as a file takes to list.
    from weightsmith.engine.sources.opening import local_checkpoint

    with local_checkpoint(argument, activity) as path:
        yield path, public_url(argument)
