"""Where a summary may go, and writing it there."""

import contextlib
import fnmatch
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.records import Records
from weightsmith.errors import WeightsmithError
from weightsmith.release.manifest import REPORT, release_around
from weightsmith.schema.source import is_url, parts_of
from weightsmith.storage.ownership import STATE_FOLDER, Owned
from weightsmith.storage.paths import is_inside
from weightsmith.storage.urls import redact
from weightsmith.tasks.summary import markdown
from weightsmith.tasks.summary.content import GENERATOR, Summary

# GitHub drops a step's summary that is larger than this.
_GITHUB_LIMIT = 2**20
_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
_ELSEWHERE = "Choose another path, such as summary.md or summary.json in the artifacts folder."


class Destination:
    """The file or stream that `project.summary` names."""

    def __init__(self, root: Path, setting: str) -> None:
        self._root = root
        self._setting = setting
        self._spelled = Path(os.path.abspath(root / setting))
        self._path = Path(os.path.realpath(self._spelled))
        self.is_json = setting.lower().endswith(".json")
        # Opened again by its name, a stream that goes to a file would have two positions in it.
        self._descriptor = _STREAMS.get(self._spelled.as_posix())
        if numbered := re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]+)", self._spelled.as_posix()):
            self._descriptor = int(numbered[1])
        # The Markdown that says that this run has started.
        self._notice = b""

    def check(self, project: Project | None) -> None:
        """Raise for a path that is no place for a summary. `project` is None if its settings are broken."""
        if is_url(self._setting):
            raise self._refusal("is a URL. Name a file, and upload that afterwards.")
        if self._spelled.is_dir():
            raise self._refusal("is a folder. Name a file.")
        with self._wording_errors():
            if not self._is_stream():
                self._refuse_reserved(project)
                self._refuse_strangers()
            elif self._descriptor is not None:
                os.write(self._descriptor, b"")
            elif not os.access(self._path, os.W_OK):
                raise self._refusal("can't be written to")

    def write(self, summary: Summary) -> None:
        """Replace the JSON, or append the Markdown. A file also gets the summary of a run that is running."""
        with self._wording_errors():
            if self._is_stream():
                if summary.status != "running":
                    self._write_to_stream(summary)
            elif self.is_json:
                Owned(self._path.parent, lambda name: self._is_replaceable()).write(
                    self._path.name, _json(summary)
                )
            else:
                self._append(summary)

    def holds_a_summary(self) -> bool:
        """Whether it is a file that an earlier run has made."""
        if self._is_stream() or not self._path.exists():
            return False
        with open(self._path, "rb") as file:
            head = file.read(200)
        if self.is_json:
            return re.match(rb'\s*{\s*"generator":\s*"%s"' % GENERATOR.encode(), head) is not None
        return head.lstrip().startswith(markdown.HEADING.encode())

    def _is_replaceable(self) -> bool:
        return self.holds_a_summary() or (self._path.is_file() and self._path.stat().st_size == 0)

    def _is_stream(self) -> bool:
        return self._descriptor is not None or (self._path.exists() and not self._path.is_file())

    def _write_to_stream(self, summary: Summary) -> None:
        content = _json(summary) if self.is_json else markdown.render(summary, _GITHUB_LIMIT // 2).encode()
        sys.stdout.flush()
        sys.stderr.flush()
        target = self._path if self._descriptor is None else os.dup(self._descriptor)
        # As for the build's lines, a reader that has gone away is no failure.
        with contextlib.suppress(BrokenPipeError), open(target, "wb") as stream:
            stream.write(content)

    def _append(self, summary: Summary) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(self._path, "a+b") as file:
            size = file.seek(0, os.SEEK_END)
            # The results take the place of our notice, unless something else has been appended since.
            start = file.seek(max(size - len(self._notice), 0))
            if self._notice and file.read() == self._notice:
                size = file.truncate(start)
            # Half of what is left, so that later commands of the same step have room too.
            room = _GITHUB_LIMIT - size if size < _GITHUB_LIMIT else _GITHUB_LIMIT
            content = markdown.render(summary, room // 2).encode()
            file.write(content)
        self._notice = content if summary.status == "running" else b""

    def _refuse_reserved(self, project: Project | None) -> None:
        names = [STATE_FOLDER, "recipes", "conf"]
        if project is not None:
            names.append(project.settings.project.cache.dir)
        for name in names:
            if self._is_in(self._root / name):
                raise self._refusal(f"is in {name}, which has another use. {_ELSEWHERE}")
        if release_around(self._path):
            raise self._refusal(f"is in a release. {_ELSEWHERE}")
        if project is None:
            return
        release = project.settings.release
        if release.version and self._is_in(self._root / release.dir / release.version):
            raise self._refusal(f"is in a release. {_ELSEWHERE}")
        artifacts = project.artifacts_dir
        is_at_top = self._path.parent == artifacts.resolve() and self._path.name.lower() != REPORT
        if self._is_in(artifacts) and not is_at_top:
            raise self._refusal(f"is among the artifacts. {_ELSEWHERE}")

    def refuse_inputs(self, project: Project, user_files: Iterable[str]) -> None:
        """Raise if the summary would damage an input, or make an artifact stale on every run.

        This composes every recipe. `user_files` are the inputs and targets of the user's own tasks.
        """
        if self._is_stream():
            return
        for file in user_files:
            if self._is_in(file):
                raise self._refusal(f"is read or written by a task in dodo.py. {_ELSEWHERE}")
        card = project.settings.release.card
        if card and self._is_in(self._root / card):
            raise self._refusal(f"is the model card. {_ELSEWHERE}")

        records = Records(project)
        may_be_globbed = not self._is_in(project.artifacts_dir)
        exists = self._path.exists()
        checked = set()
        for plan in _all_plans(project):
            patterns = [*plan.local_inputs, *self._model_folders(plan)]
            if exists and (snapshot := records.snapshot(plan.job.recipe, plan.job.name)):
                patterns += [path for path in snapshot.stamps if os.path.basename(path) == self._path.name]
            for pattern in patterns:
                if pattern in checked:
                    continue
                checked.add(pattern)
                if self._is_in(self._root / pattern) or (may_be_globbed and self._matches(pattern)):
                    raise self._refusal(f"is among the inputs of {plan.task} ({pattern}). {_ELSEWHERE}")

    def _model_folders(self, plan: Plan) -> Iterator[str]:
        """The folder whose other files go with the checkpoint, unless that is the project's or above it."""
        if not plan.job.spec.has_model_files:
            return
        for part in parts_of(plan.job.spec.source):
            path = Path(os.path.abspath(self._root / part.path))
            if path.is_file() and not self._root.is_relative_to(path.parent):
                yield os.path.dirname(part.path)

    def _refuse_strangers(self) -> None:
        if not self._path.exists() or self.holds_a_summary():
            return
        if self.is_json:
            if self._is_replaceable():
                return
            raise self._refusal("would replace a file that is not a summary. Move that away, or delete it.")
        is_markdown = self._path.suffix.lower() in (".md", ".markdown")
        # The file that a CI system provides has no suffix.
        is_provided = not self._path.suffix and (
            self._path.stat().st_size == 0 or not self._path.is_relative_to(self._root.resolve())
        )
        with open(self._path, "rb") as file:
            is_text = b"\0" not in file.read(8192)
        if not (is_text and (is_markdown or is_provided)) or self._path.stat().st_nlink > 1:
            raise self._refusal(f"would be appended to a file that has another use. {_ELSEWHERE}")

    def _is_in(self, place: str | Path) -> bool:
        """Whether the summary is this file, or in this folder, by its name or through links."""
        if is_inside(str(self._spelled), os.path.abspath(place)):
            return True
        return is_inside(str(self._path), os.path.realpath(place))

    def _matches(self, pattern: str) -> bool:
        """Whether a glob matches the summary or a folder above it, once the file is there."""
        return _matches_start(Path(os.path.abspath(self._root / pattern)).parts, self._spelled.parts)

    @contextlib.contextmanager
    def _wording_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._refusal(f"can't be written to: {error.strerror}") from None

    def _refusal(self, problem: str) -> WeightsmithError:
        return WeightsmithError(f"project.summary: {redact(self._setting)} {problem}")


def _json(summary: Summary) -> bytes:
    text = json.dumps(msgspec.to_builtins(summary), indent=1, ensure_ascii=False)
    return f"{text}\n".encode(errors="backslashreplace")


def _all_plans(project: Project) -> Iterator[Plan]:
    """The plans of every recipe that can be composed."""
    for stem in project.files:
        with contextlib.suppress(WeightsmithError):
            for recipe in project.recipes(stem):
                yield from recipe.plans.values()


def _matches_start(pattern: tuple[str, ...], path: tuple[str, ...]) -> bool:
    if not pattern:
        return True
    if not path:
        return False
    if pattern[0] == "**":
        return _matches_start(pattern[1:], path) or _matches_start(pattern, path[1:])
    is_match = pattern[0] == path[0] or fnmatch.fnmatch(path[0], pattern[0])
    return is_match and _matches_start(pattern[1:], path[1:])
