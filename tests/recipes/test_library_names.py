"""The names of Hydra, OmegaConf and PyYAML that we use and that they don't promise to keep.

If an upgrade breaks one, the failing test says which.
"""

import inspect
import pkgutil

import pytest
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError

REPOSITORY = "hydra._internal.config_repository:ConfigRepository"
PARSER = "hydra.core.override_parser.overrides_parser:OverridesParser"
OVERRIDE = "hydra.core.override_parser.types:Override"
SIGNATURES = {
    f"{REPOSITORY}.load_config": "self config_path",
    f"{REPOSITORY}.group_exists": "self config_path",
    f"{REPOSITORY}.config_exists": "self config_path",
    f"{REPOSITORY}.get_group_options": "self group_name results_filter",
    f"{REPOSITORY}._create_defaults_list": "self config_path defaults",
    "hydra._internal.defaults_list:create_defaults_list": (
        "repo config_name overrides_list prepend_hydra skip_missing"
    ),
    "hydra._internal.defaults_list:DefaultsList": "defaults",
    "hydra.core.default_element:ResultDefault": "config_path parent package",
    "hydra.plugins.config_source:ConfigResult": "provider path config header defaults_list",
    f"{PARSER}.create": "",
    f"{PARSER}.parse_overrides": "self overrides",
    f"{OVERRIDE}.is_sweep_override": "self",
    f"{OVERRIDE}.value": "self",
    "hydra.version:base_at_least": "ver",
    "hydra.version:setbase": "ver",
    "omegaconf.resolvers.oc:env": "key default",
    "yaml:SafeLoader.resolve": "self kind value implicit",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_name_exists_and_starts_with_the_parameters_that_we_use(name):
    expected = SIGNATURES[name].split()
    parameters = list(inspect.signature(pkgutil.resolve_name(name)).parameters)
    assert parameters[: len(expected)] == expected


def test_hydras_repository_keeps_its_search_path_in_sources():
    repository = object.__new__(pkgutil.resolve_name(REPOSITORY))
    repository.sources = []
    assert repository.get_sources() is repository.sources


def test_pyyamls_reader_has_the_whole_text_in_its_buffer():
    text = "a: é\r\n" * 10_000
    assert yaml.reader.Reader(text.encode("utf-16")).buffer == f"\ufeff{text}\0"


@pytest.mark.parametrize(
    ("content", "expected"), [(b"a: \xe9 ", ("utf-8", 3, 0xE9)), (b"a: \x01", ("unicode", 3, 1))]
)
def test_pyyamls_reader_error_says_what_is_wrong_and_where(content, expected):
    with pytest.raises(yaml.reader.ReaderError) as caught:
        yaml.reader.Reader(content)
    assert (caught.value.encoding, caught.value.position, caught.value.character) == expected


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"a": "${oc.env:WEIGHTSMITH_UNSET}"}, "while resolving interpolation: "),
        ({"a": "${b}", "b": "${a}"}, "(?i)recursi"),
        ({"a": {"b": "${a}"}}, "parent node"),
    ],
)
def test_omegaconfs_errors_have_the_words_that_we_look_for(data, words):
    with pytest.raises(InterpolationResolutionError, match=words):
        OmegaConf.to_container(OmegaConf.create(data), resolve=True)


def test_omegaconf_keeps_the_type_of_a_resolvers_interpolation_error():
    class ResolverError(InterpolationResolutionError):
        pass

    def fail():
        raise ResolverError("the cause")

    OmegaConf.register_new_resolver("fail", fail)
    try:
        with pytest.raises(ResolverError, match=r"^the cause\n") as caught:
            OmegaConf.to_container(OmegaConf.create({"a": "${fail:}"}), resolve=True)
    finally:
        OmegaConf.clear_resolver("fail")
    assert caught.value.full_key == "a"
