"""The manual builds as a site without a warning, and a fault in a page fails the build."""

import shutil
import subprocess

from bs4 import BeautifulSoup

from tests.project import REPOSITORY


def build(root, site):
    return subprocess.run([root / "scripts/manual", site], capture_output=True, text=True)


def test_every_page_is_in_the_menu_and_loads_nothing_from_elsewhere(tmp_path):
    done = build(REPOSITORY, tmp_path)
    assert done.returncode == 0, done.stderr
    docs = REPOSITORY / "docs"
    pages = {page.relative_to(docs).with_suffix(".html").as_posix() for page in docs.rglob("*.md")}
    home = BeautifulSoup((tmp_path / "index.html").read_text(), "html.parser")
    assert {link["href"] for link in home.select(".sidebar-tree a")} == pages - {"index.html"}
    for page in pages:
        html = BeautifulSoup((tmp_path / page).read_text(), "html.parser")
        loaded = [tag.get("src") or tag["href"] for tag in html.select("[src], link[href]")]
        assert loaded and not [address for address in loaded if "//" in address]


def test_broken_links_fail_the_build(tmp_path):
    for folder in ("docs", "scripts"):
        (tmp_path / folder).mkdir()
    shutil.copy(REPOSITORY / "docs/conf.py", tmp_path / "docs")
    shutil.copy(REPOSITORY / "scripts/manual", tmp_path / "scripts")
    # The test runs in that environment already.
    (tmp_path / "scripts/environment").write_text('#!/bin/sh\nshift 2\nexec "$@"\n')
    (tmp_path / "scripts/environment").chmod(0o755)
    (tmp_path / "docs/index.md").write_text("# Home\n\n[A page](gone.md), and [a heading](index.md#lost).\n")
    done = build(tmp_path, tmp_path / "site")
    assert done.returncode != 0
    assert "gone" in done.stderr and "lost" in done.stderr
