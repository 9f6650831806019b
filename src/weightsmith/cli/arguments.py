"""Arguments that several commands share: tasks mixed with overrides, and a path or a URL."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from weightsmith.engine.activity import Activity
from weightsmith.storage.urls import public_url


def split_tasks_and_overrides(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The task names and the overrides among a command's words. As for doit, an override has an `=`."""
    tasks = [word for word in words if "=" not in word]
    overrides = [word for word in words if "=" in word]
    return tasks, overrides


@contextmanager
def located(argument: str, activity: Activity) -> Iterator[tuple[Path, str]]:
    """Yield the local path of a path or URL, and its name for reports. A download is deleted afterwards."""
    # `is_url` is not used, because importing the schema would make `inspect` a third slower.
    if "://" not in argument:
        yield Path(argument), str(Path(argument))
        return
    # Imported only for URLs, because importing the engine takes as long as listing a file.
    from weightsmith.engine.sources.opening import local_checkpoint

    with local_checkpoint(argument, activity) as path:
        yield path, public_url(argument)
