"""Saves a TorchScript module in bytes that depend on nothing but the module."""

import itertools
import re
import tempfile
import zipfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

# Source paths, the example inputs, and an id that the writer works out anew. A file loads without them.
_LEFT_OUT = re.compile(r".*\.debug_pkl|traced_inputs.*|\.data/serialization_id")
# A class or function, as code names it and as a pickle does.
_IN_CODE = re.compile(r"__torch__(?:\.\w+)+")
_IN_PICKLE = re.compile(rb"c(__torch__[\w.\x80-\xff]*)\n([\w\x80-\xff]+)\n")
_PICKLES = ("data.pkl", "constants.pkl")


def save(module: Any, path: Path, extra_files: Mapping[str, str]) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        module.save(f"{folder}/first", _extra_files=dict(extra_files))
        with zipfile.ZipFile(f"{folder}/first") as first, path.open("wb") as file:
            members = {name.partition("/")[2]: name for name in first.namelist()}
            members = {name: member for name, member in members.items() if not _LEFT_OUT.fullmatch(name)}
            named = [name for name in members if name.startswith("code/") or name in _PICKLES]
            renamed = _with_stable_names({name: first.read(members.pop(name)) for name in named})
            # torch's own writer aligns the tensors, so that they can be mapped.
            writer: Any = torch._C.PyTorchFileWriter(file)
            for name in (*members, *renamed):
                data = renamed[name] if name in renamed else first.read(members[name])
                writer.write_record(name, data, len(data))
            writer.write_end_of_file()


def _with_stable_names(members: Mapping[str, bytes]) -> dict[str, bytes]:
    """torch numbers the variants of a class as the process meets them, so the names depend on what it has
    compiled before. Here they are numbered in the order in which the archive uses them."""
    definitions = _definitions(members)
    names: dict[str, str] = {}
    variants: Counter[str] = Counter()

    def stable(name: str) -> str:
        if name in definitions and name not in names:
            package, _, last = (plain := re.sub(r"\.___torch_mangle_\d+", "", name)).rpartition(".")
            names[name] = f"{package}.___torch_mangle_{variants[plain]}.{last}" if variants[plain] else plain
            variants[plain] += 1
        return names.get(name, name)

    def in_pickle(match: re.Match[bytes]) -> bytes:
        package, _, last = stable(b".".join(match.groups()).decode()).rpartition(".")
        return f"c{package}\n{last}\n".encode()

    pickles = {name: _IN_PICKLE.sub(in_pickle, members[name]) for name in _PICKLES}
    code: defaultdict[str, str] = defaultdict(str)
    done = 0
    # Each definition may name further ones.
    while done < len(names):
        for old, new in list(names.items())[done:]:
            text = _IN_CODE.sub(lambda match: stable(match[0]), definitions[old])
            code[f"code/{new.rpartition('.')[0].replace('.', '/')}.py"] += _with_sorted_constants(text)
            done += 1
    return {name: text.encode() for name, text in code.items()} | pickles


def _definitions(members: Mapping[str, bytes]) -> dict[str, str]:
    """The text of each class and function, by its full name."""
    found = {}
    for member in members.keys() - _PICKLES:
        package = member.removeprefix("code/").removesuffix(".py").replace("/", ".")
        for text in re.split(r"^(?=class |def )", members[member].decode(), flags=re.MULTILINE)[1:]:
            found[f"{package}.{re.split(r'[ (:]', text, maxsplit=2)[1]}"] = text
    return found


def _with_sorted_constants(text: str) -> str:
    """Scripting lists a class's constants in the order of a set, which follows the hash seed."""
    runs = itertools.groupby(text.splitlines(True), lambda line: bool(re.match(r"  \w+ : Final\[", line)))
    return "".join("".join(sorted(lines) if are_constants else lines) for are_constants, lines in runs)
