import pytest

from tests.project import Project
from weightsmith.telemetry import turn_off_telemetry

# Before any test module imports a library that reports home.
turn_off_telemetry()


@pytest.fixture
def project(tmp_path):
    """An empty project, outside the checkout."""
    return Project(tmp_path / "project")
