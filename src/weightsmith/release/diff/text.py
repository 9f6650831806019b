"""The report on two releases, for the terminal. What got worse comes last, where it is seen."""

import json
import posixpath
import textwrap
from collections import Counter
from typing import Any

from weightsmith.errors import listing
from weightsmith.inspection.files import row_lines
from weightsmith.inspection.values import FIRST_CHANGES, change_lines, indented, more_lines
from weightsmith.release.diff.compare import INPUT_KINDS
from weightsmith.text import counted, escape_controls, format_size, table

_WIDTH = 100
_FIRST_FILES = 8


def render_releases(report: dict[str, Any], everything: bool = False) -> str:
    """The text for a report of `diff_releases`. Long lists are cut short, unless `everything` is set."""
    sides = zip("AB", (report["a"], report["b"]), report["versions"], report["sizes"], strict=True)
    artifacts = {
        f"{name}:{key}": row
        for name, model in report["models"].items()
        for key, row in model["artifacts"].items()
    }
    sections = [
        [f"{side}: {path}, version {version}, {format_size(size)}" for side, path, version, size in sides],
        _overview_lines(artifacts, everything),
    ]
    for name, model in report["models"].items():
        sections.append(_under(f"Model {name}", _model_lines(model, everything)))
        for key, row in model["artifacts"].items():
            sections.append(_under(f"Artifact {name}:{key}", _artifact_lines(row, everything)))
    documents = _document_lines(report["documents"], everything)
    sections += [
        _under("Release", change_lines(report["settings"], everything) + documents),
        _under("Checks that got worse", [f"{each['task']}  {each['text']}" for each in report["worse"]]),
        [_verdict(report, artifacts)],
    ]
    return "\n\n".join("\n".join(map(_wrapped, lines)) for lines in sections if lines)


def _document_lines(rows: list[dict[str, Any]], everything: bool) -> list[str]:
    """A licence has a copy in each folder, so files that changed in the same way are shown once."""
    alike: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        alike.setdefault(json.dumps(row | {"name": posixpath.basename(row["name"])}), []).append(row)
    lines = []
    for first, *others in alike.values():
        lines += row_lines(first, everything)
        if others:
            names = [row["name"] for row in others]
            lines.append(f"  likewise {listing(names, len(names) if everything else FIRST_CHANGES)}")
    return lines


def _overview_lines(artifacts: dict[str, Any], everything: bool) -> list[str]:
    rows = []
    for task, row in artifacts.items():
        if row["change"] == "same" and not everything:
            continue
        formats = " -> ".join(dict.fromkeys(filter(None, row["formats"])))
        remark = "same files" if row["change"] == "changed" and row["same_files"] else ""
        rows.append((row["change"], task, formats, _size_text(row["sizes"]), remark))
    return table(rows, indent="")


def _size_text(sizes: list[int | None]) -> str:
    old, new = sizes
    if old is None or new is None or old == new:
        return format_size(old or new or 0)
    if format_size(old) == format_size(new) or not old:
        return f"{format_size(new)} ({new - old:+,} B)"
    return f"{format_size(old)} -> {format_size(new)} ({new / old - 1:+.1%})"


def _model_lines(model: dict[str, Any], everything: bool) -> list[str]:
    if model["change"] in ("added", "removed"):
        return [f"{model['change']}, with {counted(len(model['artifacts']), 'artifact')}"]
    lines = _under("recipe", change_lines(model["recipe"], everything))
    for kind in INPUT_KINDS:
        for change in ("changed", "added", "removed"):
            if names := [row["name"] for row in model[kind] if row["change"] == change]:
                lines.append(
                    f"{kind} {change}: {listing(names, len(names) if everything else FIRST_CHANGES)}"
                )
    for key in ("libraries", "environment", "about"):
        lines += _under(key, change_lines(model[key], everything))
    return lines


def _artifact_lines(row: dict[str, Any], everything: bool) -> list[str]:
    most_files = None if everything else _FIRST_FILES
    most_checks = None if everything else FIRST_CHANGES
    checks = [change["text"] for change in row["checks"] if not change["worse"]]
    return [
        *_under("options", change_lines(row["options"], everything)),
        *(line for file in row["files"][:most_files] for line in row_lines(file, everything)),
        *more_lines(len(row["files"]), most_files),
        *_under("checks", checks[:most_checks] + more_lines(len(checks), most_checks)),
        *_under("manifest", change_lines(row["manifest"], everything)),
    ]


def _verdict(report: dict[str, Any], artifacts: dict[str, Any]) -> str:
    counts = Counter(row["change"] for row in artifacts.values())
    changes = [change for change in ("changed", "added", "removed", "same") if counts[change]]
    parts = ", ".join(f"{counts[change]:,} {change}" for change in changes)
    text = (
        f"{'Equal' if report['equal'] else 'Different'}. Of {counted(len(artifacts), 'artifact')}: {parts}."
    )
    if report["same_files"] and not report["equal"]:
        text += " Their files are identical."
    return text


def _under(title: str, lines: list[str]) -> list[str]:
    """The lines below their title, or nothing if there are none."""
    if not lines:
        return []
    return [title, *indented(lines)]


def _wrapped(line: str) -> str:
    line = escape_controls(line)
    if len(line) <= _WIDTH:
        return line
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    return textwrap.fill(line, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)
