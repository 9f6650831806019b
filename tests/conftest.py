import os

import pytest

from tests.project import Project
from tests.servers.seaweed import seaweed
from weightsmith.telemetry import turn_off_telemetry

# Before any test module imports a library that reports home.
turn_off_telemetry()
# As in a worker, since the tests run side by side.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")

# scripts/test-toolchains runs these, with the packages that they need.
collect_ignore = ["environments"]


@pytest.fixture
def project(tmp_path):
    """An empty project, outside the checkout."""
    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def endpoint(tmp_path_factory):
    """A real S3 server, which takes many seconds to start."""
    with seaweed(tmp_path_factory.mktemp("seaweed")) as endpoint:
        yield endpoint


@pytest.fixture
def streamed(monkeypatch):
    """Jobs in this process stream their models, and tiny tensors count as large ones of several blocks."""
    monkeypatch.setattr(
        "weightsmith.engine.run.loader.is_streamed", lambda parameters, can_stream, budget: can_stream
    )
    sizes = {"tensor.SMALLEST": 48, "tensor._BLOCK": 200, "passes._BLOCK": 300, "passes._SMALL_BLOCK": 100}
    for name, size in sizes.items():
        monkeypatch.setattr(f"weightsmith.models.streaming.{name}", size)
