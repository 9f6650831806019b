"""Sizes of dimensions: the ranges that they are for, and those that follow from others, as in
`total: past + sequence`, or in a shape's `h // 4`.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated

from weightsmith.errors import WeightsmithError
from weightsmith.schema.arithmetic import is_size_expression, names_in, size_of
from weightsmith.schema.base import Options, doc

DimSize = Annotated[int, doc("A size.", ge=0)]


class SizeRange(Options, frozen=True):
    """One entry of `dims`, when that is a mapping: the sizes that a dynamic axis is for."""

    size: Annotated[DimSize | tuple[DimSize, ...], doc("The example's size, or a list of sizes to check.")]
    min: Annotated[DimSize | None, doc("The smallest size. Default: the smallest that the model takes.")] = (
        None
    )
    max: Annotated[DimSize | None, doc("The largest size. Default: the largest that the model takes.")] = None
    multiple_of: Annotated[int, doc("Every size is a multiple of this.", ge=1)] = 1

    def __post_init__(self) -> None:
        if not self.sizes:
            raise ValueError("size can't be empty")
        for size in self.sizes:
            if not self.includes(size):
                raise ValueError(f"the size {size} is not {self}")

    @property
    def sizes(self) -> tuple[int, ...]:
        """The sizes that it lists, the example's first."""
        if isinstance(self.size, int):
            return (self.size,)
        return self.size

    @property
    def limits(self) -> dict[str, int]:
        """Those of min, max and multiple_of that are set."""
        limits = {
            "min": self.min,
            "max": self.max,
            "multiple_of": None if self.multiple_of == 1 else self.multiple_of,
        }
        return {key: value for key, value in limits.items() if value is not None}

    def includes(self, size: int) -> bool:
        is_too_large = self.max is not None and size > self.max
        return size >= (self.min or 0) and not is_too_large and size % self.multiple_of == 0

    def nearest(self, size: int) -> int:
        """The largest size of the range up to `size`, or else its smallest. That is 0 only if it says so."""
        step = self.multiple_of
        least = min(1, *self.sizes) if self.min is None else self.min
        if self.max is not None:
            size = min(size, self.max)
        return max(size // step, -(-least // step)) * step

    def within(self, outer: "SizeRange") -> "SizeRange":
        """This range, with the limits of `outer` where it sets none. Raises ValueError if it is wider."""
        limits = outer.limits | self.limits
        inner = SizeRange(self.size, **limits)
        is_lower = (inner.min or 0) < (outer.min or 0)
        is_higher = outer.max is not None and limits["max"] > outer.max
        if is_lower or is_higher or inner.multiple_of % outer.multiple_of:
            raise ValueError(f"it includes sizes that are not {outer}")
        return inner

    def __str__(self) -> str:
        """Such as `from 32 up to 1024 in multiples of 8`."""
        return describe_limits(self.limits) or "of any size"


def limits_by_dim(ranges: Mapping[str, SizeRange]) -> dict[str, dict[str, int]]:
    """The ranges as JSON data, as files and manifests hold them."""
    return {dim: ranges[dim].limits for dim in sorted(ranges)}


def describe_limits(limits: Mapping[str, int]) -> str:
    """`SizeRange.limits` in words. Other keys are ignored."""
    words = {"min": "from", "max": "up to", "multiple_of": "in multiples of"}
    return " ".join(f"{word} {limits[key]}" for key, word in words.items() if key in limits)


# A size, sizes to check, a range, or an expression.
DimSpec = int | tuple[int, ...] | SizeRange | str


class SizeError(WeightsmithError):
    """A dimension's expression has no valid result for these sizes."""

    def __init__(self, dim: str, problem: str) -> None:
        # Both go to the base class, so that the error can be pickled.
        super().__init__(dim, problem)
        self.key = "inputs" if is_expression(dim) else f"dims.{dim}"
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


def operands(size: DimSpec | None) -> list[str]:
    """The dimensions that an expression names. Raises ValueError if the expression is not valid."""
    if not isinstance(size, str):
        return []
    return names_in(size)


def with_operands(names: Iterable[str], dims: Mapping[str, DimSpec]) -> list[str]:
    """The names, followed by all the dimensions that their expressions depend on."""
    needed = list(dict.fromkeys(names))
    # The loop also visits the names that it appends.
    for name in needed:
        size = dims.get(name, name if is_expression(name) else None)
        needed += [operand for operand in operands(size) if operand not in needed]
    return needed


def is_expression(axis: int | str) -> bool:
    """Whether an axis of a shape is written as arithmetic, such as `h // 4`.

    In an input, that is a dimension of its own, with this text for its name and for its size.
    """
    return isinstance(axis, str) and not axis.isidentifier() and is_size_expression(axis)


def with_expressions(shape: Iterable[int | str], sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes`, and those of the shape's expressions that follow from them."""
    known = dict(sizes)
    for axis in map(str, filter(is_expression, shape)):
        if axis not in sizes and all(name in sizes for name in names_in(axis)):
            try:
                known[axis] = size_of(axis, sizes)
            except ValueError:
                # No tensor has this size, so none fits.
                known[axis] = -1
    return known


def range_of(size: DimSpec) -> SizeRange:
    """Any entry of `dims` but an expression, as a range. A size or a list of them sets no limits."""
    assert not isinstance(size, str)
    if isinstance(size, SizeRange):
        return size
    return SizeRange(size)


def example_sizes(dims: Mapping[str, DimSpec]) -> dict[str, int]:
    """One size for each dimension: the first of those that it lists, or the result of its expression."""
    sizes = {name: range_of(size).sizes[0] for name, size in dims.items() if not isinstance(size, str)}
    return derive(dims, sizes)


def derive(dims: Mapping[str, DimSpec], sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes`, with each dimension that is an expression computed from the others. Raises SizeError."""

    def sized(name: str) -> int:
        expression = dims.get(name)
        if not isinstance(expression, str):
            return sizes[name]
        known = {operand: sized(operand) for operand in names_in(expression)}
        try:
            return size_of(expression, known)
        except ValueError as error:
            raise SizeError(name, str(error)) from None

    return {name: sized(name) for name in dict.fromkeys([*sizes, *dims])}
