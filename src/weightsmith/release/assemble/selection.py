"""Selects the artifacts of a release or the report, and finds mistakes before any of them is built."""

import os
import re
from pathlib import Path

from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.release.manifest import ARCHIVE_SUFFIXES, CHECKSUMS, release_around
from weightsmith.schema.source import is_url
from weightsmith.storage.ownership import STATE_FOLDER

_VERSION = re.compile(r"\w([\w.+-]{0,98}\w)?")


def included(project: Project, task: str) -> list[Plan]:
    """The plans for the task `release` or `report`. A parent is included only if it is selected itself."""
    if task == "report":
        return project.default_plans()
    _check_settings(project)
    plans = _matching_plans(project) if project.settings.release.include else project.default_plans()
    if not plans:
        raise WeightsmithError(
            "there is nothing to release: a plain doit builds no recipe. Name some in release.include."
        )
    for name in {plan.job.recipe for plan in plans}:
        if name.upper() == CHECKSUMS:
            raise WeightsmithError(f"a release has a file {CHECKSUMS}, so rename the recipe '{name}'")
    return plans


def release_folder(project: Project) -> Path:
    """Where the release goes: release.dir/release.version. Raises if either setting can't be used."""
    settings = project.settings.release
    if not settings.version:
        raise WeightsmithError("a release needs a version: doit release release.version=1.0.0")
    if not _VERSION.fullmatch(settings.version) or settings.version.lower().endswith(ARCHIVE_SUFFIXES):
        raise WeightsmithError(
            f"release.version: {settings.version!r} can't name a release's folder. Use up to 100 letters, "
            "digits and . _ + -, with a letter or digit at each end and no archive's suffix, as in 1.2.0-rc1."
        )
    if is_url(settings.dir):
        raise WeightsmithError("release.dir must be a folder, not a URL. Upload the release afterwards.")
    folder = Path(os.path.abspath(project.root / settings.dir))
    if os.path.lexists(folder) and not folder.is_dir():
        raise WeightsmithError(f"release.dir: {settings.dir} is not a folder")
    if release_around(folder.resolve()):
        raise WeightsmithError(
            f"release.dir: {settings.dir} is a release, or is in one. Name the folder that holds releases."
        )
    target = folder / settings.version
    _refuse_reserved_folders(project, target.resolve())
    return target


def _refuse_reserved_folders(project: Project, target: Path) -> None:
    settings = project.settings.project
    for name in (settings.artifacts_dir, settings.cache.dir, STATE_FOLDER, "recipes", "conf"):
        if target.is_relative_to((project.root / name).resolve()):
            raise WeightsmithError(
                f"release.dir: the release would be in {name}, which has another use. "
                "Choose a folder for releases alone."
            )


def _check_settings(project: Project) -> None:
    """Raise for a folder, a version, a card or a signing key that would fail the release after the build."""
    release_folder(project)
    if card := project.settings.release.card:
        from weightsmith.release.card.own_card import read_own_card

        read_own_card(project.root, card)
    if sign := project.settings.release.sign:
        from weightsmith.release.verify.signing import SigningKey

        SigningKey(project.root, sign.key)


def _matching_plans(project: Project) -> list[Plan]:
    plans: dict[str, Plan] = {}
    for pattern in project.settings.release.include:
        matches = project.matching(pattern)
        if not matches:
            raise WeightsmithError(f"release.include: {project.unknown_task(pattern)}")
        for recipe, name in matches:
            plan = recipe.plans[name]
            plans[plan.task] = plan
    return list(plans.values())
