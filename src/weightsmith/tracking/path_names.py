"""Names for the files that a job was seen to read, which still hold in a copy of the project or elsewhere.

A name is a path relative to the project, an absolute path, or a path below one of these anchors:

    $HF_HUB_CACHE, $TORCH_HOME    where Hugging Face and torch keep downloads
    $SITE                         where a plugin is installed
    ~                             the home folder, for the hidden folders in it
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from weightsmith.tracking.hooks.origins import is_below, is_installed
from weightsmith.tracking.modules import usual_path

HUB = "$HF_HUB_CACHE"
TORCH = "$TORCH_HOME"
SITE = "$SITE"
HOME = "~"
ANCHORS = (HUB, TORCH, SITE, HOME)

# Stands for the `%` of percent-encoding. No path has a NUL, so a name with a real `%` needs no escaping.
_PERCENT = "\0"
# Files of these kinds may spell out where other files are.
_TEXT_SUFFIXES = (".py", ".sh", ".json", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".txt", ".csv", ".env")
_MOST_TEXT_BYTES = 1 << 20


def anchor_of(name: str) -> str | None:
    """The part of a name that leads to different folders on different machines."""
    first, _, rest = name.partition("/")
    if first == SITE:
        package = rest.partition("/")[0]
        return f"{SITE}/{package}"
    if first in ANCHORS:
        return first
    return None


def anchor_path(anchor: str, environment: Mapping[str, str] = os.environ) -> str:
    """Where an anchor leads on this machine."""
    if anchor.startswith(SITE):
        return _installed_path(anchor.partition("/")[2])
    cache = environment.get("XDG_CACHE_HOME") or "~/.cache"
    hf_home = environment.get("HF_HOME") or f"{cache}/huggingface"
    folders = {
        HUB: environment.get("HF_HUB_CACHE") or environment.get("HUGGINGFACE_HUB_CACHE") or f"{hf_home}/hub",
        TORCH: environment.get("TORCH_HOME") or f"{cache}/torch",
        HOME: "~",
    }
    return os.path.abspath(os.path.expanduser(folders[anchor]))


def locate(name: str, root: Path, environment: Mapping[str, str] = os.environ) -> Path:
    """The path that a name stands for, in the project at `root`."""
    name = unescape(name)
    if anchor := anchor_of(name):
        return Path(anchor_path(anchor, environment) + name.removeprefix(anchor))
    return Path(os.path.abspath(root / name))


def escape(name: str) -> str:
    """Percent-encode a name that is not UTF-8, which no record could hold. Any other name stays as it is."""
    try:
        name.encode()
    except UnicodeEncodeError:
        return quote(os.fsencode(name), safe="/$:").replace("%", _PERCENT)
    return name


def unescape(name: str) -> str:
    """Undo `escape`."""
    if is_utf8(name):
        return name
    return os.fsdecode(_unquoted(name))


def is_utf8(name: str) -> bool:
    """Whether `escape` has left the name as it was."""
    return _PERCENT not in name


def display_name(name: str) -> str:
    r"""A name for messages, in which a byte that is not UTF-8 looks like `\xe9`."""
    if is_utf8(name):
        return name
    return _unquoted(name).decode(errors="backslashreplace")


class _Routes(NamedTuple):
    """How the code may have got to a path."""

    by_own_location: bool
    by_absolute_path: bool


class PathNamer:
    """Names the paths that one job has read, so that a copy of the project tracks the right files.

    Code gets to /srv/lib from /srv/project in one of two ways: by its own location, or by that text.
    In a copy of both folders, the first way leads to the copy and the second to the original. So a path is
    named absolutely if something that the job read spells it out, and else relative to the project. Where
    that is unclear, it gets both names.
    """

    def __init__(
        self,
        root: str,
        import_roots: Sequence[str],
        environment: Mapping[str, str],
        texts: Iterable[str],
        files: Iterable[str],
    ) -> None:
        """An absolute path may be spelt out in `texts`, and in the `files` that the job has read."""
        self._root = root
        self._anchors = {anchor: anchor_path(anchor, environment) for anchor in (HUB, TORCH, HOME)}
        self._relative_import_roots = [
            os.path.abspath(os.path.join(root, folder))
            for folder in import_roots
            if not os.path.isabs(folder)
        ]
        text = "\n".join([*texts, *import_roots, *map(_lines_with_paths, files)])
        text = text.replace("\\\\", "/").replace("\\", "/")
        self._text = text.replace("~/", f"{Path(self._anchors[HOME]).as_posix()}/")
        self._known_routes: dict[tuple[str, str], _Routes] = {}

    def names(self, path: str) -> list[str]:
        """The one or two names of an absolute path."""
        if anchored := self._anchored_name(path):
            return [escape(anchored)]
        absolute_name = escape(Path(path).as_posix())
        try:
            common = os.path.commonpath([self._root, path])
        except ValueError:
            # It is on another drive.
            return [absolute_name]
        routes = self._routes_to(path, common)
        names = []
        if routes.by_own_location:
            names.append(escape(self._relative_name(path)))
        if routes.by_absolute_path:
            names.append(absolute_name)
        return names

    def _relative_name(self, path: str) -> str:
        name = Path(os.path.relpath(path, self._root)).as_posix()
        if name.partition("/")[0] in ANCHORS:
            return f"./{name}"
        return name

    def _anchored_name(self, path: str) -> str | None:
        download_caches = {HUB: self._anchors[HUB], TORCH: os.path.join(self._anchors[TORCH], "hub")}
        for anchor, cache in download_caches.items():
            if is_below(path, cache) and not is_below(self._root, cache):
                return _name_below(anchor, self._anchors[anchor], path)
        if is_installed(path):
            folders = [folder for folder in usual_path() if is_below(path, folder)]
            if not folders:
                return None
            return _name_below(SITE, max(folders, key=len), path)
        home = self._anchors[HOME]
        is_hidden_in_home = path.startswith(os.path.join(home, "."))
        # If the project is in the same hidden folder, the path is a neighbour like any other.
        if is_hidden_in_home and is_below(home, os.path.commonpath([self._root, path])):
            return _name_below(HOME, home, path)
        return None

    def _routes_to(self, path: str, common: str) -> _Routes:
        """`common` is the deepest folder that holds both the path and the project."""
        below_common = Path(path).relative_to(common).parts
        branch = below_common[0] if below_common else ""
        if (common, branch) not in self._known_routes:
            self._known_routes[common, branch] = self._find_routes(common, branch)
        routes = self._known_routes[common, branch]
        if common != self._root and any(is_below(path, folder) for folder in self._relative_import_roots):
            return _Routes(
                by_own_location=True, by_absolute_path=routes.by_absolute_path and not _is_top(common)
            )
        return routes

    def _find_routes(self, common: str, branch: str) -> _Routes:
        """The routes to all that is in `common/branch`."""
        is_in_project = common == self._root
        if _is_top(common) or self._is_spelt_out(Path(common, branch), ending=r"(?![\w.-])"):
            return _Routes(by_own_location=is_in_project, by_absolute_path=True)
        # The code may join the rest to the common folder, or to the home folder, which it needn't spell out.
        is_common_spelt_out = self._is_spelt_out(Path(common), ending=r"/?(?![\w./-])")
        is_through_home = common == self._anchors[HOME] and not is_in_project
        return _Routes(by_own_location=True, by_absolute_path=is_common_spelt_out or is_through_home)

    def _is_spelt_out(self, path: Path, ending: str) -> bool:
        return re.search(rf"(?<![\w.-]){re.escape(path.as_posix())}{ending}", self._text) is not None


def _installed_path(package: str) -> str:
    """Where the usual search path has a package, or else where its last folder would."""
    paths = [os.path.join(folder, package) for folder in usual_path()]
    for path in paths:
        if os.path.exists(path):
            return path
    return paths[-1]


def _unquoted(name: str) -> bytes:
    return unquote_to_bytes(name.replace("%", "%25").replace(_PERCENT, "%"))


def _name_below(anchor: str, folder: str, path: str) -> str:
    return f"{anchor}/{Path(path).relative_to(folder).as_posix()}"


def _is_top(folder: str) -> bool:
    """Whether it is the root of the file system."""
    return folder == os.path.dirname(folder)


@lru_cache(maxsize=10_000)
def _lines_with_paths(path: str) -> str:
    """The lines of a small text file that may hold an absolute path."""
    try:
        if not path.endswith(_TEXT_SUFFIXES) or os.path.getsize(path) > _MOST_TEXT_BYTES:
            return ""
        lines = Path(path).read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return ""
    return "\n".join(line for line in lines if "/" in line or "\\" in line)
