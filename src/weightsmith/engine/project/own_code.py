"""Digests of Weightsmith's own code, so that an upgrade rebuilds the artifacts whose code it changes."""

from collections.abc import Iterator
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

import weightsmith
from weightsmith.storage.digests import digest_bytes, digest_json

_PACKAGE = Path(weightsmith.__file__).parent


@cache
def code_digest(roots: tuple[str, ...], apart: tuple[str, ...] = ()) -> str:
    """A digest of the modules in `roots` and of all that they import, short of the packages in `apart`."""
    # A checkout with Windows line ends is the same code.
    sources = (_file(name).read_bytes().replace(b"\r\n", b"\n") for name in reachable(roots, apart))
    return digest_json([digest_bytes(source) for source in sources])


def reachable(roots: tuple[str, ...], apart: tuple[str, ...] = ()) -> list[str]:
    found, waiting = set(), list(roots)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += (each for each in _imports(name) if not any(_is_in(each, other) for other in apart))
    return sorted(found)


def _is_in(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


@cache
def _file(module: str) -> Path:
    stem = _PACKAGE.joinpath(*module.split(".")[1:])
    for file in (stem / "__init__.py", stem.with_suffix(".py")):
        if file.is_file():
            return file
    raise ModuleNotFoundError(f"{module} is missing from this installation of Weightsmith", name=module)


@cache
def _imports(module: str) -> frozenset[str]:
    """Those inside functions too. The bytecode is cached, so reading it is faster than parsing."""
    code = SourceFileLoader(module, str(_file(module))).get_code(module)
    assert code is not None
    names = set(_names(code))
    # Only an import statement puts a dotted name among the names that code uses.
    imported = {name for name in names if name.startswith("weightsmith.")}
    packages = [name for name in imported if _file(name).name == "__init__.py"]
    # A relative import names a neighbour by its last part alone.
    if b"from ." in _file(module).read_bytes():
        packages.append(module if _file(module).name == "__init__.py" else module.rpartition(".")[0])
    members = {
        f"{package}.{file.stem}" for package in packages for file in _file(package).parent.glob("[!_]*")
    }
    return frozenset(imported | {name for name in members if name.rpartition(".")[2] in names})


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
