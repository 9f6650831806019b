"""The keys `kind` and `samples`."""

from typing import Annotated

from weightsmith.schema.base import FilePath, Options, doc

# As an input's `data`, this says that the kind makes the data from `samples`. It is internal: recipes don't
# write it.
FROM_KIND = "<samples>"


class KindOptions(Options, frozen=True, kw_only=True):
    """The keys of `kind` that every kind has. A kind's own options extend them."""

    name: Annotated[str, doc("The library that the model comes from.")]
    files: Annotated[
        tuple[FilePath, ...], doc("Folders or URLs with files that the source lacks, such as a tokenizer.")
    ] = ()


class SampleFiles(Options, frozen=True):
    """The `samples` key: raw texts, images or sounds, which the kind turns into inputs."""

    text: Annotated[FilePath | None, doc("A file of lines, or CSV or JSON Lines with `column`.")] = None
    column: Annotated[tuple[str, ...], doc("The column of the text, or two for pairs of texts.")] = ()
    images: Annotated[FilePath | None, doc("A glob of image files.")] = None
    audio: Annotated[FilePath | None, doc("A glob of sound files.")] = None

    def __post_init__(self) -> None:
        if sum(given is not None for given in (self.text, self.images, self.audio)) != 1:
            raise ValueError("give one of text, images and audio")
        if self.column and self.text is None:
            raise ValueError("column belongs to text")
        if len(self.column) > 2:
            raise ValueError("column takes one name, or two for pairs of texts")

    @property
    def path(self) -> str:
        """The path or glob of the samples, whichever key gives it."""
        return self.text or self.images or self.audio or ""
