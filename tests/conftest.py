import pytest

from tests.project import Project


@pytest.fixture
def project(tmp_path):
    """An empty project, outside the checkout."""
    return Project(tmp_path / "project")
