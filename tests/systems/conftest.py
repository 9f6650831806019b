import pytest

from tests.systems.systems import SYSTEMS, WINDOWS, SystemProject


@pytest.fixture(params=SYSTEMS)
def system(request, tmp_path):
    """An empty project on each other system."""
    return SystemProject(tmp_path, request.param)


@pytest.fixture(params=WINDOWS)
def windows(request, tmp_path):
    """An empty project on Windows."""
    return SystemProject(tmp_path, request.param)
