import sys
import textwrap

import pytest

from weightsmith.errors import WeightsmithError
from weightsmith.models.targets import UserCodeError, instantiate, locate


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes importable files of a package `zoo`, which is forgotten afterwards."""

    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))

    write("zoo/__init__.py")
    write("zoo/nets.py", "def record(*args, **named):\n    return args, named\nWIDTH = 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] == "zoo"]:
        del sys.modules[name]


@pytest.mark.parametrize("path", ["zoo.nets.record", "zoo.nets:record"])
def test_submodules_are_imported_on_the_way(write, path):
    assert locate(path, "model")(1) == ((1,), {})


def test_a_class_method_can_be_the_target():
    assert instantiate({"_target_": "fractions.Fraction.from_float", "_args_": [0.5]}, "model") == 0.5


def test_a_module_is_found_behind_a_function_of_its_name(write):
    write("zoo/__init__.py", "from zoo.unet import unet")
    write("zoo/unet.py", "def unet():\n    return 'function'\ndef small():\n    return 'small'")
    assert locate("zoo.unet", "model")() == "function"
    assert locate("zoo.unet.small", "model")() == "small"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("zooo.nets.record", "there is no module 'zooo'.*project.code"),
        ("zoo.nets.recrod", "'zoo.nets' has no 'recrod'. Did you mean 'zoo.nets.record'"),
        ("zoo.net.record", "'zoo' has no 'net'. Did you mean 'zoo.nets'"),
        ("zoo.nets.WIDTH", "is not a class or a function"),
    ],
)
def test_a_wrong_name_is_explained(write, path, message):
    with pytest.raises(WeightsmithError, match=f"^model: .*{message}"):
        locate(path, "model")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import not_installed_anywhere", "No module named 'not_installed_anywhere'"),
        ("def Net(:", "SyntaxError"),
        ("import sys; sys.exit(0)", r"called sys\.exit\(0\)"),
    ],
)
def test_a_module_that_fails_to_import_shows_its_own_file(write, code, message):
    write("zoo/broken.py", code)
    with pytest.raises(UserCodeError, match=message) as caught:
        locate("zoo.broken.Net", "model")
    assert 'broken.py", line 1' in str(caught.value)


def test_an_exception_shows_the_users_frames_and_no_others(write):
    write("zoo/bad.py", "import json\ndef Net():\n    json.loads('{')")
    with pytest.raises(UserCodeError) as caught:
        instantiate({"_target_": "zoo.bad.Net"}, "model")
    first, *frames = str(caught.value).splitlines()
    assert first.startswith("model: calling zoo.bad.Net failed: json.decoder.JSONDecodeError")
    assert frames == ['  File "zoo/bad.py", line 3, in Net', "    json.loads('{')"]


def test_arguments_arrive_as_plain_data_with_nested_targets_made_first(write):
    half = {"_target_": "fractions.Fraction", "_args_": [1, 2]}
    spec = {"_target_": "zoo.nets.record", "_args_": [half], "sizes": (1, 2), "heads": {"a": [half]}}
    assert instantiate(spec, "model", "first") == (("first", 0.5), {"sizes": [1, 2], "heads": {"a": [0.5]}})


def test_partial_and_recursive_work_as_in_hydra(write):
    inner = {"_target_": "zoo.nets.record", "_partial_": True, "eps": 1}
    _, named = instantiate({"_target_": "zoo.nets.record", "norm": inner}, "model")
    assert named["norm"](8) == ((8,), {"eps": 1})
    spec = {"_target_": "zoo.nets.record", "_recursive_": False, "_convert_": "all", "norm": inner}
    assert instantiate(spec, "model") == ((), {"norm": inner})


def test_a_nested_failure_names_its_key(write):
    with pytest.raises(WeightsmithError, match=r"^model\.backbone: can't import zoo\.nets\.nothing"):
        instantiate({"_target_": "zoo.nets.record", "backbone": {"_target_": "zoo.nets.nothing"}}, "model")


def test_a_partial_is_called_once_it_has_its_first_arguments(write):
    assert instantiate({"_target_": "zoo.nets.record", "_partial_": True}, "optimizer", [1]) == (([1],), {})


def test_code_that_wants_omegaconfs_containers_is_told_how_to_get_them(write):
    write("zoo/hydra.py", "def Net(config):\n    return config.width")
    spec = {"_target_": "zoo.hydra.Net", "config": {"width": 3}}
    with pytest.raises(UserCodeError, match="write `_convert_: none`"):
        instantiate(spec, "model")
    assert instantiate(spec | {"_convert_": "none"}, "model") == 3
    with pytest.raises(WeightsmithError, match=r"model\._convert_: 'al' is not allowed. Did you mean 'all'"):
        instantiate(spec | {"_convert_": "al"}, "model")
