"""Running OmegaConf's interpolation, with our resolvers `file` and `calc`, and explaining its errors.

OmegaConf doesn't document the function behind `oc.env`, or the words that it wraps a resolver's error in.
They are used only here, and tests/recipes/test_library_names.py names them.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from functools import cache
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException
from omegaconf.resolvers.oc import env

from weightsmith.checkpoints.references import escaped
from weightsmith.errors import WeightsmithError
from weightsmith.recipes.config_files import ConfigFiles
from weightsmith.recipes.data_files import file_value
from weightsmith.recipes.saved_configs import unresolved_in
from weightsmith.schema.arithmetic import calculate
from weightsmith.schema.conform import SchemaError
from weightsmith.schema.scalars import as_text

# OmegaConf's resolvers are global, so ours learn here which composition is asking.
_current_files: ContextVar[ConfigFiles] = ContextVar("current_files")


class _ResolverError(InterpolationResolutionError):
    """A mistake in a call of our resolvers. OmegaConf keeps the type of such an error, and adds the key."""


def interpolate(data: dict[Any, Any], templates: Mapping[str, str], files: ConfigFiles) -> dict[Any, Any]:
    """`data` with every `${...}` resolved. `templates` has the interpolations by their keys, for messages."""
    _current_files.set(files)
    try:
        resolved = OmegaConf.to_container(OmegaConf.create(data), resolve=True)
    except GrammarParseError as error:
        key = str(error.full_key or "")
        template = templates.get(key, "${")
        hint = "Put the expression in quotes: ${calc:'...'}" if "calc:" in template else "Is a } missing?"
        raise SchemaError(key, f"'{template}' is no valid interpolation. {hint}") from None
    except RecursionError:
        raise SchemaError("", "its interpolations form a cycle") from None
    except OmegaConfBaseException as error:
        raise SchemaError(str(error.full_key or ""), _describe_problem(error)) from None
    assert isinstance(resolved, dict)
    return resolved


@cache
def register_resolver(name: str) -> bool:
    """Register `file` or `calc`. Returns False if dodo.py has a resolver of that name, which then stays."""
    if OmegaConf.has_resolver(name):
        return False
    OmegaConf.register_new_resolver(name, _resolve_file if name == "file" else _resolve_calc)
    return True


@cache
def record_computed_variable_names() -> None:
    """Make `oc.env` record what it reads. Only it learns the name in `${oc.env:${each.size}_TOKEN}`."""
    OmegaConf.register_new_resolver("oc.env", _resolve_variable, replace=True)


def _resolve_variable(name: str, *default: Any) -> str | None:
    if files := _current_files.get(None):
        files.environment.observe(f"env:{name}", files.reads)
    return env(name, *default)


def _resolve_file(*arguments: Any) -> Any:
    if len(arguments) not in (1, 2) or not arguments[0]:
        raise _ResolverError("write ${file:PATH} or ${file:PATH,a.b}, with quotes around a comma")
    if problem := unresolved_in(" ".join(map(str, arguments))):
        raise _ResolverError(problem)
    try:
        value = file_value(_current_files.get(), *(as_text(str(argument)) for argument in arguments))
    except WeightsmithError as error:
        raise _ResolverError(str(error)) from None
    if isinstance(value, dict | list):
        # Other interpolations can reach into it only if it is one of OmegaConf's containers.
        return OmegaConf.create(escaped(value))
    return value


def _resolve_calc(*arguments: Any) -> float:
    if len(arguments) != 1:
        raise _ResolverError("write ${calc:'EXPRESSION'}, with one expression in quotes")
    expression = str(arguments[0])
    if problem := unresolved_in(expression):
        raise _ResolverError(problem)
    try:
        return calculate(as_text(expression))
    except ValueError as error:
        raise _ResolverError(f"${{calc:...}}: {error}") from None


def _describe_problem(error: OmegaConfBaseException) -> str:
    """The cause of the error, without the lines and the words that OmegaConf puts around it."""
    first_line = str(error).splitlines()[0]
    if isinstance(error, _ResolverError):
        return first_line
    problem = first_line.rpartition("while resolving interpolation: ")[2].strip('"')
    # OmegaConf has no exception type for a cycle.
    if "recursi" in problem.lower() or "parent node" in problem:
        return "its interpolation forms a cycle"
    return problem
