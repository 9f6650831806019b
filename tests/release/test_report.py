"""The report as a browser shows it, and what it covers."""

import itertools
import shutil

import pytest

from tests.checkpoint_files import save_checkpoint
from tests.release.releasing import add_net, built
from weightsmith.release.overview import NotBuilt, ShownArtifact, ShownFile, ShownModel
from weightsmith.release.report.layers import MAX_COLUMNS, LayerCharts
from weightsmith.release.report.page import render_page
from weightsmith.release.report.project_report import remove_report, write_report
from weightsmith.release.report.scatter import scatters
from weightsmith.text import figure, percent

MARKUP = "</script><img src=x>'\"&amp;{{ 1 }}"


def artifact(name, format_, size, error, layers=(), score=None, sparse=False, **options):
    checks = {"read_back": {"tensors": 3}, "outputs": {"error": error, "tolerance": 0.5}}
    checks |= {"metric": {"source": 0.99, "artifact": score, "max_drop": 0.1}} if score else {}
    group, key = ("sparsity", "sparsity") if sparse else ("cast", "error")
    details = {group: {key: 0.25, "tensors": {layer: {key: value} for layer, value in dict(layers).items()}}}
    files = [ShownFile(f"{name}.pt", size, "ab" * 32)]
    return ShownArtifact(name, {"format": format_, **options}, {"checks": checks, "details": details}, files)


def model(name, layers=4, label="block"):
    names = [f"{label}.{number}.attention.output.weight" for number in range(layers)]
    errors = {layer: (number + 1) * 1e-4 for number, layer in enumerate(names)}
    shares = {layer: number / layers for number, layer in enumerate(names)}
    lineage = [
        artifact("stripped", "torch", 4_000_000, 0.0),
        artifact("half", "torch", 2_000_000, 3e-4, errors, dtype="float16"),
        artifact("sparse", "sparse", 1_000_000, 0.3, shares, score=0.95, sparse=True),
        artifact("onnx", "onnx", 4_010_000, 2e-7),
        artifact("int8", "onnx", 1_100_000, 0.01, score=0.985, quantize="static", **{"from": "onnx"}),
    ]
    return ShownModel(
        name, "nets.Net", f"{label}.ckpt", [ShownFile(f"{label}.ckpt", 8_000_000, None)], lineage
    )


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page offline. It must ask for nothing, and log nothing."""
    complaints, pages = [], []

    def show(models, width=1200, not_built=(), **options):
        path = tmp_path / "report.html"
        path.write_bytes(render_page(models, None, not_built))
        page = browser.new_page(viewport={"width": width, "height": 900}, offline=True, **options)
        page.on("request", lambda request: request.url == path.as_uri() or complaints.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield show
    for page in pages:
        page.close()
    assert complaints == []


def boxes(page, selector):
    return [each.bounding_box() for each in page.locator(selector).all()]


def test_the_charts_are_true_to_the_figures_even_without_scripts(show):
    page = show([model("net")], java_script_enabled=False)
    assert page.locator("header dt").all_inner_texts()[:2] == ["model", "artifacts"]
    assert page.locator(".tree li li b").all_inner_texts() == ["int8"]
    widths = [box["width"] for box in boxes(page, ".bars i")]
    assert [width / widths[0] * 8 for width in widths] == pytest.approx([8, 4.01, 4, 2, 1.1, 1], abs=0.02)

    dots = dict(zip(("stripped", "half", "sparse", "onnx", "int8"), boxes(page, "circle"), strict=False))
    assert sorted(dots, key=lambda name: dots[name]["y"]) == ["sparse", "int8", "half", "onnx", "stripped"]
    assert sorted(dots, key=lambda name: dots[name]["x"])[:3] == ["sparse", "int8", "half"]
    sparse, int8, source = (box["y"] for box in boxes(page, "circle")[5:])
    assert (sparse - source) / (int8 - source) == pytest.approx(8, rel=0.1)
    labels = boxes(page, ".scatter svg > text")
    assert len(labels) == 8
    for a, b in itertools.combinations(labels, 2):
        assert abs(a["y"] - b["y"]) > 10 or a["x"] + a["width"] <= b["x"] or b["x"] + b["width"] <= a["x"]

    heights = [box["height"] for box in boxes(page, ".columns path")]
    assert heights[0] / heights[1] == pytest.approx(0.75, abs=0.01)
    text = page.inner_text("main")
    assert all(words in text for words in ("75% in block.3.", "error 3e-4 ≤ 0.5", "0.99 → 0.985", "ab" * 32))


def test_names_stay_text_and_the_charts_read_them_out(show):
    odd = model(MARKUP, label=MARKUP)
    odd.lineage.append(artifact(MARKUP, MARKUP, 1, MARKUP))
    page = show([odd])
    chart = page.locator(".layers").last
    chart.locator("svg").hover(position={"x": 2, "y": 30})
    assert chart.locator("p").text_content() == f"1e-4 in {MARKUP}.0.attention.output.weight"
    chart.locator("svg").press("ArrowRight")
    assert chart.locator("p").text_content().startswith("2e-4 in")
    chart.locator("summary").click()
    assert chart.locator("li span").first.text_content() == f"{MARKUP}.0.attention.output.weight"
    assert page.inner_text("h2") == MARKUP == page.locator("tbody th").last.inner_text()
    assert page.locator("img").count() == 0 and page.locator("script").count() == 1


@pytest.mark.parametrize(("scheme", "width"), [("light", 320), ("dark", 700)])
def test_it_fits_narrow_screens_and_has_contrast(show, scheme, width):
    page = show([model("long_name" * 12, label="x" * 200), model("net")], width, color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    def luminance(selector, property_):
        colour = page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{property_}")
        parts = (((int(part) / 255 + 0.055) / 1.055) ** 2.4 for part in colour[4:-1].split(","))
        return sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), parts, strict=True)) + 0.05

    card = luminance(".model", "backgroundColor")
    assert (card < 0.1) == (scheme == "dark")
    for ink in (luminance("h2", "color"), luminance("code", "color"), luminance(".ticks", "fill")):
        assert max(ink / card, card / ink) >= 4.5


def test_failures_come_first_stay_text_and_fit_a_phone(show):
    reason = f"{MARKUP}\n  {'x' * 300}"
    not_built = [NotBuilt("net:child", False, "needs net:q4"), NotBuilt("net:q4", True, reason, True)]
    page = show([model("net")], width=360, not_built=not_built)
    assert page.locator(".unbuilt b").all_inner_texts() == ["net:q4", "net:child"]
    assert page.locator(".unbuilt pre").text_content() == reason and page.locator("img").count() == 0
    assert {"failed", "not built"} < set(page.locator("header dt").all_inner_texts())
    assert boxes(page, ".unbuilt")[0]["y"] < boxes(page, ".model")[0]["y"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_two_hundred_models_are_a_list_to_filter(show, tmp_path):
    page = show([model(f"net-{number}", layers=150) for number in reversed(range(200))])
    assert page.locator("h2").nth(10).inner_text() == "net-10"
    assert (tmp_path / "report.html").stat().st_size < 6_000_000
    assert page.evaluate("document.documentElement.scrollHeight") < 200 * 60
    page.fill("input", "NET-13 onnx")
    assert page.locator(".model:visible").count() == 11
    page.fill("input", "net-137")
    assert page.locator(".model:visible .tree").is_visible() and page.inner_text("output") == "1 of 200"
    page.evaluate("location.hash = 'net-5'")
    page.wait_for_selector("#net-5[open]", state="attached")


def test_very_many_tensors_share_columns_and_the_worst_still_shows():
    errors = {f"t{number}": 1e-4 for number in range(100_000)} | {"t77777": 0.5}
    twins = [artifact(name, "torch", 1, 0.0, errors) for name in "ab"]
    charts = LayerCharts(ShownModel("net", None, None, [], twins))
    (chart,) = charts.charts
    assert (len(charts.names), chart.artifacts, chart.highest) == (MAX_COLUMNS, ["a", "b"], "0.5 in t77777")


def test_without_a_model_a_pruned_artifact_is_not_plotted_as_exact():
    kinds = {"half": {}, "pruned": {"prune": {"sparsity": 0.9}}, "small": {"from": "pruned"}}
    manifest = {"details": {"cast": {"error": 0.0}}}
    lineage = [ShownArtifact(name, {"format": "torch", **keys}, manifest, []) for name, keys in kinds.items()]
    (chart,) = scatters(ShownModel("net", None, None, [], lineage))
    assert [point.name for point in chart.points] == ["half"]


def test_figures_never_round_to_nothing_or_to_all():
    assert [percent(share) for share in (0, 1e-6, 0.5, 0.99999, 1)] == ["0%", "<0.1%", "50%", "99.9%", "100%"]
    assert [figure(value) for value in (0.0, 2.69e-4, 0.34, 1234.5, 1024)] == [
        "0",
        "2.7e-4",
        "0.34",
        "1,234",
        "1,024",
    ]


def test_it_covers_other_recipes_while_they_are_up_to_date(project):
    add_net(project)
    add_net(project, "never", default=False)
    add_net(project, "extra", {"a": {"format": "torch"}}, default=False, source={"path": "extra.ckpt"})
    save_checkpoint(project / "extra.ckpt")
    built(project, tasks=["extra"])
    (project / "extra.ckpt").touch()
    assert write_report(*built(project, tasks=["net"])) == "artifacts/report.html  2 models, 4 artifacts"
    page = (project / "artifacts/report.html").read_text(encoding="utf-8")
    assert project.manifest("extra:a")["files"][0]["blake3"] in page and str(project.root) not in page
    save_checkpoint(project / "extra.ckpt", head=1)
    assert write_report(*built(project, tasks=["net"])).endswith("3 artifacts; left out as stale: extra:a")


def test_only_our_own_report_is_removed(project):
    add_net(project)
    opened, plans = built(project, tasks=["net"])
    path = project / "artifacts/report.html"
    write_report(opened, plans)
    assert remove_report(opened, dry_run=True) == path and path.exists()
    assert remove_report(opened, dry_run=False) == path and not path.exists()
    path.write_text("<p>mine</p>")
    assert remove_report(opened, dry_run=False) is None and path.exists()
