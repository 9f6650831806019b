"""Arguments that are a path or a URL, for commands that only read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from weightsmith.engine.activity import Activity
from weightsmith.storage.urls import public_url


@contextmanager
def located(argument: str, activity: Activity) -> Iterator[tuple[Path, str]]:
    """Yield the local path and its name for reports. A download is deleted when the block ends."""
    # `is_url` is not used, because importing the schema would make `inspect` a third slower.
    if "://" not in argument:
        yield Path(argument), str(Path(argument))
        return
    # Imported only for URLs, because importing the engine takes as long as listing a file.
    from weightsmith.engine.sources.opening import local_checkpoint

    with local_checkpoint(argument, activity) as path:
        yield path, public_url(argument)
