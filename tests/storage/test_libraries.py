import pytest

from weightsmith.engine.cluster.versions import current_versions
from weightsmith.storage.libraries import installed_versions, library_version


@pytest.mark.parametrize(("module", "version"), [("engine9", "1.2"), ("engine9_gpu", None)])
def test_a_variant_answers_for_a_distribution_only_if_it_brings_the_module(
    tmp_path, monkeypatch, request, module, version
):
    request.addfinalizer(installed_versions.cache_clear)
    request.addfinalizer(library_version.cache_clear)
    (tmp_path / "engine9_gpu-1.2.dist-info").mkdir()
    (tmp_path / module).mkdir()
    (tmp_path / module / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert current_versions()["engine9"] == library_version("engine9") == version
