"""docs/reference/python.md has every public name, and all that it shows exists as it is shown."""

import dataclasses
import inspect
import pkgutil
import re

import pytest

import weightsmith
from tests.project import REPOSITORY
from weightsmith import plugin, tasks
from weightsmith.engine.results import Result

PAGE = (REPOSITORY / "docs/reference/python.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^#+ (.*)\n((?:(?!#).*\n)*)", PAGE, re.MULTILINE))
CLASSES = [heading for heading in SECTIONS if heading in plugin.__all__]

# Members of the classes that plugins extend, which only the built-in formats and kinds may rely on.
# A new member goes either on the page or here.
INTERNAL = {
    "Format": """
        advice check_keys check_libraries check_plan dynamic_dims is_held_to_model job layout other_suffixes
        parent runs_a_program suggested target_dtype timing_program
    """,
    "WeightsFormat": """
        cast_options check_strict_load encoded expected keeps_header keeps_state_dict needs_kind
        needs_tied_names read_back weights_to_write
    """,
    "RuntimeFormat": """
        check_kind_files dynamic_key exporting is_cast_on_loading is_half kind_files kind_files_prefix
        last_resort load_rounded may_run_in_float16 range_details size_ranges tools workarounds write_graph
    """,
    "Viewer": """
        compares diff files_beside inspect is_derived render render_diff
    """,
    "ModelKind": """
        copied_entries dtype_if_quantized exported_part is_changed_by_adapters layout left_out_of_exports
        load_ties_tensors makes_model native_weights open_base open_dequantized quantized_libraries
        require_libraries scratch_folder shares_passes with_adapter_files
    """,
}


def shown(heading):
    """Each name in the first column of a section's tables, with its parameters if it is shown as a call."""
    cells = re.findall(r"^\| (`.*?`) \|", SECTIONS[heading], re.MULTILINE)
    return re.findall(r"`([\w.]+)(\(.*?\))?`", " ".join(cells))


def members(cls):
    """The public attributes of a class, with those that only its instances have."""
    names = set(dir(cls))
    for base in cls.__mro__:
        names.update(inspect.get_annotations(base))
        if base.__module__.startswith("weightsmith.") and not dataclasses.is_dataclass(base):
            names.update(re.findall(r"self\.(\w+)(?:: \w+)? = ", inspect.getsource(base)))
    return {name for name in names if not name.startswith("_")}


def assert_takes(function, call):
    """The call has the function's first parameters, and all those that are required."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    arguments = [argument for argument in call[1:-1].split(", ") if argument]
    keywords = [each for each in parameters if each.kind is each.KEYWORD_ONLY]
    others = [each for each in parameters if each not in keywords]
    assert len(arguments) <= len(others), (function, call)
    for argument, parameter in zip(arguments, others, strict=False):
        spellings = (parameter.name, str(parameter.replace(annotation=parameter.empty)))
        assert argument in spellings or argument.startswith('"'), (function, call)
    left_out = [*others[len(arguments) :], *keywords]
    assert all(each.default is not each.empty for each in left_out), (function, call)


def test_the_functions_are_the_public_ones():
    public = [f"{module.__name__}.{name}" for module in (weightsmith, tasks) for name in module.__all__]
    assert {name for name, call in shown("Functions") if call} == set(public)
    for name, call in shown("Functions"):
        found = pkgutil.resolve_name(name)
        if call:
            assert_takes(found, call)
    assert all(f"`{field.name}`" in SECTIONS["Functions"] for field in dataclasses.fields(Result))


def test_the_page_names_all_of_the_plugin_module_and_nothing_else():
    helpers = shown("Helpers")
    capitalized = set(re.findall(r"`([A-Z]\w+)`", PAGE[PAGE.index("## Formats") :]))
    assert {*CLASSES, *capitalized, *dict(helpers), "doc"} == set(plugin.__all__)
    for name, call in helpers:
        if call:
            assert_takes(getattr(plugin, name), call)


@pytest.mark.parametrize("heading", CLASSES)
def test_each_member_that_is_shown_exists(heading):
    cls = getattr(plugin, heading)
    assert shown(heading)
    for name, call in shown(heading):
        assert name in members(cls)
        member = getattr(cls, name, None)
        assert bool(call) == (inspect.isfunction(member) or inspect.ismethod(member)), name
        if call:
            assert_takes(member, call)


@pytest.mark.parametrize("heading", INTERNAL)
def test_each_member_of_a_base_class_is_shown_or_internal(heading):
    cls = getattr(plugin, heading)
    inherited = set()
    if issubclass(cls, plugin.Format) and cls is not plugin.Format:
        inherited = members(plugin.Format)
    not_shown = members(cls) - inherited - set(dict(shown(heading)))
    assert not_shown == set(INTERNAL[heading].split())
