"""Recipes of one release that start from each other's artifacts."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from weightsmith.release.manifest import Release
from weightsmith.schema.source import is_url


class Chains:
    """Finds the sources that are files of the release, by their digest and the end of their path."""

    def __init__(self, release: Release) -> None:
        released: dict[str, list[str]] = {}
        for file in release.files_of_artifacts():
            released.setdefault(file.sha256, []).append(file.path)
        # For each recipe, maps a source's recorded path to that file's path in the release.
        self.links = {
            name: {
                source.path: path
                for source in model.inputs.sources
                for path in released.get(source.sha256, ())
                if source.path.endswith(f"/{path}")
                and not is_url(source.path)
                and _maker(path) in release.models.keys() - {name}
            }
            for name, model in release.models.items()
        }

    def in_release(self, name: str, recorded: str) -> str | None:
        """The path in the release of a file or folder that recipe `name` reads, if it is there."""
        wanted = PurePosixPath(recorded)
        for source, path in self.links[name].items():
            if PurePosixPath(source).is_relative_to(wanted):
                below = len(PurePosixPath(source).relative_to(wanted).parts)
                return "/".join(path.split("/")[: -below or None]) or None
        return None

    def makers(self, name: str) -> list[str]:
        return sorted({_maker(path) for path in self.links[name].values()})

    def order(self) -> Iterator[str]:
        """Each recipe after those whose artifacts it reads."""
        seen: set[str] = set()

        def visit(name: str) -> Iterator[str]:
            if name not in seen:
                seen.add(name)
                for maker in self.makers(name):
                    yield from visit(maker)
                yield name

        for name in self.links:
            yield from visit(name)


def _maker(path: str) -> str:
    return path.partition("/")[0]
