"""The `model` key of a first recipe, from what the checkpoint and the project's source say.

It is written out only if it is sure to make the checkpoint's model. Otherwise it is a comment.
"""

import ast
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.entries import entry, plain_entry
from weightsmith.checkpoints.tree import Inert, children, is_module
from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.hyperparameters import CONSTRUCTOR_ENTRIES, saved_sections
from weightsmith.models.pickled_model import Stored, pickled_model
from weightsmith.models.saved_arguments import NOT_ARGUMENTS
from weightsmith.scaffold.constructor import construction_of, is_namespace, outside_call
from weightsmith.scaffold.fitting import project_settings
from weightsmith.scaffold.project_code import Class, ProjectCode
from weightsmith.scaffold.yaml_text import quoted
from weightsmith.text import escape_controls
from weightsmith.transforms.source import LoadedSource

RECORD_COMMAND = "weightsmith record -- python SCRIPT ARGS..."

_UNKNOWN_CLASS = "MODULE.CLASS"
_PURPOSE = "each artifact's outputs are checked too, and graphs can be exported"
_INPUTS = [
    "# inputs:",
    "#   NAME: {shape: [batch, 3, 224, 224]}",
    "# If a script of yours runs the model, this writes a whole recipe from it:",
    f"#   {RECORD_COMMAND}",
]


def model_hint(notes: list[str] | None = None, model: list[str] | None = None) -> list[str]:
    """Comments on adding the model and its inputs. `model` has the lines that are likely, if any are."""
    lines = [
        f"With the model and its inputs, {_PURPOSE}.",
        *(notes or ()),
        *(model or [f"model: {{_target_: {_UNKNOWN_CLASS}}}"]),
    ]
    return [*(f"# {escape_controls(line)}" for line in lines), *_INPUTS]


def model_lines(source: LoadedSource, root: Path, may_be_live: bool) -> list[str]:
    """The end of a recipe. Without `may_be_live`, the recipe's weights aren't simply those of `source`."""
    settings = project_settings(root)
    code = ProjectCode([root / folder for folder in (settings.code if settings else (".",))])
    if pickled := pickled_model(source):
        return _from_pickled_model(pickled, source, code, may_be_live)
    return _from_saved_arguments(source, code)


def _from_pickled_model(
    pickled: Stored, source: LoadedSource, code: ProjectCode, may_be_live: bool
) -> list[str]:
    kind = pickled.value.kind
    opening = f"The checkpoint holds a whole {kind}"
    if kind.startswith("torch.nn."):
        return model_hint([f"{opening}. Write a function that makes it, and name that:"])
    if kind.startswith("__main__."):
        # It was defined in the script that saved it, which has another name when it is imported.
        classes = [each for each in code.classes() if each.node.name == kind.rpartition(".")[2]]
        fitting = [
            each
            for each in classes
            if not construction_of(each, pickled.value, pickled.place, code).mismatches
        ]
        classes = fitting or classes
        if not classes:
            note = f"{opening}, from the script that saved it. Put that class into a module of the project."
            return model_hint([note], [f"model: {{_target_: MODULE.{kind.rpartition('.')[2]}}}"])
        found = classes[0]
        if len(classes) > 1:
            note = f"{opening}, which may be any of {listing(each.name for each in classes)}."
            return model_hint([note], _key_lines(found.name, dict.fromkeys(found.parameters)))
    elif known := code.find_class(kind):
        found = known
    else:
        note = f"{opening}. Its source is not under project.code, so its arguments aren't known."
        return _from_saved_arguments(source, code, [note], kind)

    construction = construction_of(found, pickled.value, pickled.place, code)
    arguments = {name: construction.arguments.get(name) for name in found.parameters}
    lines = _key_lines(found.name, arguments)
    doubt = next(iter(construction.mismatches), None) or _doubt(found, pickled.value, arguments, code)
    if doubt:
        return model_hint([f"{opening}. The lines below need a look, since {doubt}."], lines)
    if not may_be_live:
        return model_hint([f"{opening}."], lines)
    return [*lines, f"# With its inputs, {_PURPOSE}.", *_INPUTS]


def _doubt(
    found: Class, module: Inert, arguments: Mapping[str, Stored | None], code: ProjectCode
) -> str | None:
    """Why a call of the class with these arguments may not give the pickled model, if it may not."""
    bases = [found.module.full_name(base) for base in found.node.bases]
    if found.constructor is None or bases not in (["torch.nn.Module"], ["torch.nn.modules.Module"]):
        return f"a base class of {found.name} may take arguments of its own"
    signature = found.constructor.args
    if unknown := [name for name, stored in arguments.items() if stored is None]:
        return f"it doesn't store {listing(unknown)} as given"
    if signature.vararg or signature.kwarg or len(signature.posonlyargs) > 1 or found.node.decorator_list:
        return "the constructor may have been given more than these arguments"
    if call := outside_call(found, code):
        return f"the constructor calls {call}"
    if any(map(_is_altered, _modules_in(module))):
        return "some layers have hooks or parametrizations, as pruning and weight norm leave them"
    return code.import_problem(found.module.name)


def _modules_in(model: Inert) -> Iterator[Inert]:
    seen = set()
    todo = [model]
    while todo:
        module = todo.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield module
            todo += filter(is_module, children(module).values())


def _is_altered(module: Inert) -> bool:
    has_hooks = any(module.attributes.get(name) for name in ("_forward_hooks", "_forward_pre_hooks"))
    return has_hooks or "parametrizations" in children(module) or module.kind.startswith("torch.ao.")


def _from_saved_arguments(
    source: LoadedSource, code: ProjectCode, notes: list[str] | None = None, target: str | None = None
) -> list[str]:
    """A comment with the settings that the checkpoint stores. They don't say for sure what took them."""
    sections = saved_sections(source.checkpoint)
    notes = list(notes or ())
    for place, section in list(sections.items())[:4]:
        names = (str(name) for name in section if name not in NOT_ARGUMENTS)
        notes.append(f"The checkpoint stores under {place}: {listing(names, 12)}.")
    target = target or _saved_target(sections)
    classes = []
    if target:
        classes = list(filter(None, [code.find_class(target)]))
    elif sections:
        classes = _classes_with_these_layers(source, code)
        if classes:
            notes.append(f"Layers with the weights' names are in {listing(each.name for each in classes)}.")

    if len(classes) == 1:
        arguments = {
            name: _saved_argument(classes[0], name, sections, source) for name in classes[0].parameters
        }
        return model_hint(notes, _key_lines(classes[0].name, arguments))
    lines = _key_lines(target or _UNKNOWN_CLASS, {})
    if places := [place for place in sections if place.rpartition("/")[2] in CONSTRUCTOR_ENTRIES]:
        lines.append(f"  _kwargs_: {_from_checkpoint(places[0])}")
    elif sections:
        lines.append(f"  ARGUMENT: {{_checkpoint_: {quoted(next(iter(sections)))}/NAME}}")
    return model_hint(notes, lines)


def _saved_target(sections: Mapping[str, Mapping[str, Any]]) -> str | None:
    """The class that Hydra or Lightning's command line has saved with the arguments."""
    for section in sections.values():
        for key in ("_target_", "_class_path", "class_path"):
            if isinstance(name := _plain(section.get(key)), str):
                return name
    return None


def _classes_with_these_layers(source: LoadedSource, code: ProjectCode) -> list[Class]:
    layers = {name.partition(".")[0] for name in source.weights}
    return [each for each in code.classes() if layers <= set(each.assigned())]


def _saved_argument(
    found: Class, name: str, sections: Mapping[str, Mapping[str, Any]], source: LoadedSource
) -> Stored | None:
    """The stored setting of this name, or the group of settings that has all which is read from it."""
    for place, section in sections.items():
        if name in section:
            node = section[name]
            return Stored(f"{place}/{name}", node if is_namespace(node) else _plain(node))
    read = set()
    for node in ast.walk(found.constructor or found.node):
        match node:
            case ast.Attribute(ast.Name(owner), key) | ast.Subscript(ast.Name(owner), ast.Constant(str(key))):
                if owner == name:
                    read.add(key)
    for place, section in sections.items():
        if read and read <= section.keys():
            return Stored(place, entry(source.checkpoint, place))
    return None


def _plain(node: Any) -> Any:
    """The node as plain data, or as it is if only the training code could work that out."""
    try:
        return plain_entry(node)
    except WeightsmithError:
        return node


def _key_lines(target: str, arguments: Mapping[str, Stored | None]) -> list[str]:
    lines = ["model:", f"  _target_: {quoted(target)}"]
    for name, stored in arguments.items():
        if stored is None:
            lines.append(f"  # {name}: the checkpoint doesn't say")
            continue
        value = _from_checkpoint(stored.place)
        if is_namespace(stored.value):
            value = f"{{_target_: argparse.Namespace, _kwargs_: {value}}}"
        elif (
            isinstance(stored.value, str | int | float | None) and len(shown := json.dumps(stored.value)) < 40
        ):
            value += f"   # {shown}"
        lines.append(f"  {quoted(name)}: {value}")
    return lines


def _from_checkpoint(place: str) -> str:
    return f"{{_checkpoint_: {quoted(place)}}}"
