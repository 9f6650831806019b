"""Models that draw random numbers: whether a graph can hold them, and whether a file really does."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from weightsmith.checks.compare import output_error, outputs_differ
from weightsmith.checks.traits import traits_of
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.analysis.rng import Draw, record_draws
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.outputs import name_outputs
from weightsmith.models.runner import ModelRunner, Runner
from weightsmith.models.saved_state import same_values
from weightsmith.models.seeding import EXTREMES, Extreme, force_extreme_draws
from weightsmith.models.targets import user_code

# Several seeds are tried, since a yes-or-no draw can come out the same a few times.
_TRIES = 12
_OTHER_SEEDS = 3
# Rounding can swallow noise that moves an output by less.
_ABOVE_ROUNDING = 5e-3
_Pair = tuple[torch.Tensor, torch.Tensor]
_REMEDY = "Make the noise an input, or switch it off."


@dataclass
class RandomOps:
    """The random operators that the source model calls."""

    # Whether any of torch's random numbers flow into the outputs, even if they are multiplied by zero.
    is_drawn: bool = False
    # The operators that change the outputs, each with the first place where it does.
    operators: dict[str, str] = field(default_factory=dict)
    # Why no graph can hold it.
    problem: str = ""


def random_ops_of(model: ModelRunner) -> RandomOps:
    """The source model's random operators, found once for all artifacts."""
    example = model.example()
    return model.remembered(["random ops", model.key(example)], lambda source: _find(source, example))


def refuse_unsupported_draws(model: ModelRunner, format_name: str, keeps: Callable[[str], bool]) -> None:
    """Refuse, before an export, a model whose outputs depend on draws that the file can't make."""
    random_ops = random_ops_of(model)
    if random_ops.problem:
        raise WeightsmithError(random_ops.problem)
    for operator, place in random_ops.operators.items():
        if not keeps(operator):
            raise WeightsmithError(
                f"{place} draws random numbers with torch's `{operator}`, which a file of format "
                f"{format_name} can't do in a way that can be checked. {_REMEDY}"
            )


def check_random_draws(
    model: ModelRunner, case: Case, run: Runner, tolerance: float | None
) -> dict[str, Any]:
    """Compare under other seeds. The usual one is the export's too, so frozen random numbers pass with it.

    `tolerance` is None for a lossy file, which only has to move with the seed as the model does.
    """
    operators = random_ops_of(model).operators
    expected, actual = model.reference(case), run(case.inputs)
    varied = 0
    for salt in range(1, _TRIES + 1):
        with model.reseeded(salt):
            other_expected = model.run(case.inputs)
            other_actual = run(case.inputs)
        for name in expected:
            pairs = (actual[name], other_actual[name]), (expected[name], other_expected[name])
            if not _follows(*pairs, tolerance):
                operator, place = next(iter(operators.items()))
                in_file, in_model = (output_error(second, first) for first, second in pairs)
                raise CheckError(
                    f"its noise is frozen, missing or scaled wrongly: other random numbers move output "
                    f"'{name}' by {in_file:.2g} in the file and by {in_model:.2g} in the model. "
                    f"They come from `{operator}` in {place}."
                )
        varied += outputs_differ(other_expected, expected)
        if varied == _OTHER_SEEDS:
            break
    return {"operators": sorted(operators), "seeds": salt + 1}


def _follows(actual: _Pair, expected: _Pair, tolerance: float | None) -> bool:
    """Whether an output of the file changes between two seeds as the model's does."""
    file_stays = same_values(*actual)
    is_float = expected[0].is_floating_point()
    if tolerance is not None:
        allowed = 3 * max(tolerance, output_error(actual[0], expected[0]))
        if output_error(actual[1], expected[1]) > allowed and (file_stays or is_float):
            return False
    if len({output.shape for output in (*actual, *expected)}) > 1:
        return expected[0].shape == expected[1].shape or not file_stays or tolerance is None
    model_moves = output_error(expected[1], expected[0]) > _ABOVE_ROUNDING
    if not (model_moves and is_float and expected[0].numel() >= 4):
        return True
    in_file, in_model = ((second - first).double().flatten() for first, second in (actual, expected))
    slope = float(in_file @ in_model / (in_model @ in_model))
    # A lossy file's error has no particular direction, whereas wrongly scaled draws follow the model's.
    is_aligned = (in_file - slope * in_model).norm() < in_model.norm() * max(slope, 1) / 4
    return not (is_aligned and abs(slope - 1) > 1 / 3)


def _find(model: ModelRunner, example: Case) -> RandomOps:
    traits = traits_of(model)
    if traits.generators.others and (
        not traits.is_repeatable or _depends_on_other_generators(model, example)
    ):
        generator, place = next(iter(traits.generators.others.items()))
        return RandomOps(
            problem=f"{place} draws random numbers with {generator}, and an export would freeze them into "
            "constants. Draw them with torch (randn, rand and the like), or make the noise an input."
        )
    if traits.is_repeatable and not traits.generators.has_torch:
        return RandomOps()

    draws = _Draws(model, example)
    if draw := draws.first_that_matters(lambda draw: draw.arguments.get("generator") is not None):
        return _refused(
            draw, "from a generator of its own, which a file doesn't have. Leave `generator` out."
        )
    if draw := draws.first_that_matters(lambda draw: not draw.is_live):
        return _refused(
            draw,
            "and turns them into a Python value, which an export would freeze. Use tensor operations such "
            "as torch.where, or make the noise an input.",
        )
    live_operators = dict.fromkeys(draw.operator for draw in draws.all if draw.is_live)
    effective = list(filter(None, map(draws.first_of_operator, live_operators)))
    if effective and not any(_with_other_seeds(model, example)):
        return _refused(
            effective[0], f"but seeds them itself, and a file would draw others each time. {_REMEDY}"
        )
    return RandomOps(bool(live_operators), {draw.operator: draw.place for draw in effective})


class _Draws:
    """The draws of one call of the model. It finds which matter by drawing some of them again."""

    def __init__(self, model: ModelRunner, case: Case) -> None:
        self._model = model
        self._inputs = case.inputs
        self.all, self._outputs = record_draws(model, case.inputs)

    def first_that_matters(self, is_chosen: Callable[[Draw], bool]) -> Draw | None:
        """One of the chosen draws, preferably a live one, if other numbers for them change the outputs."""
        chosen = {index: draw for index, draw in enumerate(self.all) if is_chosen(draw)}
        if not chosen:
            return None
        salts: list[int | Extreme] = list(range(_TRIES))
        if any(draw.leaves_tensors and not draw.is_live for draw in chosen.values()):
            # The ends of the range show a branch that is seldom taken.
            salts += EXTREMES
        for salt in salts:
            _, outputs = record_draws(self._model, self._inputs, chosen.keys(), salt)
            if outputs_differ(outputs, self._outputs):
                return min(chosen.values(), key=lambda draw: not draw.is_live)
        return None

    def first_of_operator(self, operator: str) -> Draw | None:
        return self.first_that_matters(lambda draw: draw.operator == operator)


def _refused(draw: Draw, why: str) -> RandomOps:
    return RandomOps(problem=f"{draw.place} draws random numbers with torch's `{draw.operator}`, {why}")


def _depends_on_other_generators(model: ModelRunner, example: Case) -> bool:
    """Whether the outputs change when Python's and NumPy's generators give other numbers."""
    expected = model.reference(example)
    # The ends of the range show a branch that is seldom taken.
    salts: list[int | Extreme] = [*EXTREMES, *range(1, _TRIES)]
    return any(outputs_differ(_with_others_reseeded(model, example, salt), expected) for salt in salts)


def _with_other_seeds(model: ModelRunner, case: Case) -> Iterator[bool]:
    """For one seed after another, whether it changes the outputs."""
    for salt in range(1, 4 * _TRIES):
        with model.reseeded(salt):
            outputs = model.run(case.inputs)
        yield outputs_differ(outputs, model.reference(case))


def _with_others_reseeded(model: ModelRunner, case: Case, salt: int | Extreme) -> Tensors:
    """The outputs when all but torch draw other numbers."""
    with model.isolated(), user_code("running the model"):
        if isinstance(salt, int):
            random.seed(model.spec.seed + salt)
            np.random.seed((model.spec.seed + salt) % 2**32)
        else:
            force_extreme_draws(salt)
        result = model.call(*(tensor.clone() for tensor in case.inputs.values()))
        return {name: each.clone() for name, each in name_outputs(result, model.spec.outputs).items()}
