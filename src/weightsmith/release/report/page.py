"""The report's HTML. All is drawn here; the page's script only filters, and reads out the charts."""

import base64
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

import weightsmith
from weightsmith.release.overview import ShownModel, figure, percent
from weightsmith.release.report.drawing import draw
from weightsmith.release.report.layers import LayerCharts
from weightsmith.release.report.scatter import scatters
from weightsmith.storage.libraries import library_version
from weightsmith.units import counted, format_size

_HERE = Path(__file__).parent
_MARK = '<meta name="generator" content="Weightsmith report 1">'
# With more models than this, all start folded: a browser lays out only what is unfolded.
_MOST_UNFOLDED = 6
_MOST_FILES = 40
# page.css has so many.
_HUES = 8


def render_page(models: Sequence[ShownModel], version: str | None) -> bytes:
    """`version` is a release's, whose digests are SHA-256. A project's are BLAKE3."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    formats = list(dict.fromkeys(artifact.format for model in models for artifact in model.lineage))

    def colour(format_: str) -> str:
        return f"hue{formats.index(format_) % _HUES}" if format_ in formats else "source"

    environment.filters |= {
        "size": format_size,
        "percent": percent,
        "figure": figure,
        "counted": counted,
        "colour": colour,
        "draw": lambda chart: draw(chart, colour),
    }
    script = (_HERE / "page.js").read_text(encoding="utf-8")
    page = environment.get_template("page.html").render(
        mark=_MARK,
        style=(_HERE / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        models=sorted(models, key=_in_natural_order),
        artifacts=[artifact for model in models for artifact in model.artifacts],
        checks=sum(len(list(artifact.checks())) for model in models for artifact in model.artifacts),
        version=version,
        weightsmith=weightsmith.__version__,
        unfolded=len(models) <= _MOST_UNFOLDED,
        most_files=_MOST_FILES,
        scatters=scatters,
        charts_mark=_charts_mark(),
        layer_charts=LayerCharts,
    )
    return page.encode(errors="backslashreplace")


def _in_natural_order(model: ShownModel) -> list[str]:
    """run-2 comes before run-10."""
    return [re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), model.name.casefold()), model.name]


def _charts_mark() -> str:
    return f'<meta name="charts" content="Matplotlib {library_version("matplotlib")}">'


def is_drawn_otherwise(path: Path) -> bool:
    """Whether another version of Matplotlib drew the page's charts, which may have moved their ticks."""
    with open(path, "rb") as file:
        head = file.read(400)
    return b'<meta name="charts"' in head and _charts_mark().encode() not in head


def is_our_page(path: Path) -> bool:
    with open(path, "rb") as file:
        return _MARK.encode() in file.read(200)
