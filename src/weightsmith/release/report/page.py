"""Renders the report's HTML, charts included. The page's script only filters models and shows figures."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2

import weightsmith
from weightsmith.release.overview import NotBuilt, ShownModel
from weightsmith.release.report.layers import LayerCharts
from weightsmith.release.report.scatter import scatter_svg, scatters
from weightsmith.storage.libraries import library_version
from weightsmith.text import counted, figure, format_size, percent

_HERE = Path(__file__).parent
# Shows that a file is our report, and so may be replaced or removed.
_GENERATOR_TAG = '<meta name="generator" content="Weightsmith report 1">'
# With more models than this, all start folded: a browser lays out only what is unfolded.
_MAX_UNFOLDED_MODELS = 6
_MAX_FILES_SHOWN = 40
# The number of colours in page.css.
_HUES = 8


def render_page(
    models: Sequence[ShownModel], version: str | None, not_built: Sequence[NotBuilt] = ()
) -> bytes:
    """The report on these models.

    `version` is a release's, whose digests are labelled SHA-256. It is None for a project, which has BLAKE3.
    """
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
        """The CSS class that colours a format, or the source."""
        if format_ not in formats:
            return "source"
        return f"hue{formats.index(format_) % _HUES}"

    environment.filters |= {
        "size": format_size,
        "percent": percent,
        "figure": figure,
        "counted": counted,
        "colour": colour,
        "draw": lambda chart: scatter_svg(chart, colour),
    }
    artifacts = [artifact for model in models for artifact in model.artifacts]
    script = (_HERE / "page.js").read_text(encoding="utf-8")
    page = environment.get_template("page.html").render(
        generator_tag=_GENERATOR_TAG,
        style=(_HERE / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        models=sorted(models, key=_natural_sort_key),
        artifacts=artifacts,
        checks=sum(len(list(artifact.checks())) for artifact in artifacts),
        failed=[each for each in not_built if each.has_failed],
        skipped=[each for each in not_built if not each.has_failed],
        not_built_in=Counter(each.recipe for each in not_built),
        version=version,
        weightsmith=weightsmith.__version__,
        unfolded=len(models) <= _MAX_UNFOLDED_MODELS,
        max_files=_MAX_FILES_SHOWN,
        scatters=scatters,
        charts_tag=_charts_tag(),
        layer_charts=LayerCharts,
    )
    return page.encode(errors="backslashreplace")


def is_drawn_by_other_matplotlib(path: Path) -> bool:
    """Whether another version of Matplotlib drew the page's charts, which may have moved their ticks."""
    with open(path, "rb") as file:
        head = file.read(400)
    return b'<meta name="charts"' in head and _charts_tag().encode() not in head


def is_our_page(path: Path) -> bool:
    """Whether the file is a report that Weightsmith wrote."""
    with open(path, "rb") as file:
        return _GENERATOR_TAG.encode() in file.read(200)


def _natural_sort_key(model: ShownModel) -> list[str]:
    """Sorts run-2 before run-10."""
    return [re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), model.name.casefold()), model.name]


def _charts_tag() -> str:
    return f'<meta name="charts" content="Matplotlib {library_version("matplotlib")}">'
