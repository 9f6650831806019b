"""Which licence files and which card, of those in a folder, are a model's.

A licence among code covers that code, and one in Downloads may be anything's. Neither is taken.
"""

import re
from collections.abc import Callable
from pathlib import Path

from weightsmith.storage.model_cards import CARD, split_card
from weightsmith.storage.side_files import (
    MODEL_MARKS,
    PIPELINE_INDEX,
    PROJECT_FILES,
    ListFolder,
    is_license,
    is_personal_folder,
    local_entries,
)

# In bytes. A larger file is no licence and no card.
LARGEST = 16 * 2**20
# What is asked for where a folder can't be listed.
USUAL_NAMES = (
    CARD, "LICENSE", "LICENSE.md", "LICENSE.txt", "LICENCE", "LICENSE-MODEL", "MODEL_LICENSE", "COPYING",
    "NOTICE", "NOTICE.md", "NOTICE.txt", "USE_POLICY.md", "config.json", "pyproject.toml", "setup.py",
)  # fmt: skip
_LICENSE_FOLDER = re.compile(r"licen[cs]es?", re.IGNORECASE)
# As in LICENSE-MODEL, which a repository of code has beside its own.
_NAMES_THE_MODEL = re.compile(r"model|weights", re.IGNORECASE)
_CHECKOUT_FILES = frozenset({".git", "requirements.txt"})

# The licence files and the card of a folder with their content, and the names of its other entries with none.
Listing = dict[str, bytes | None]


def is_document(name: str) -> bool:
    """Whether a path in a folder is that of its card, or of a licence file."""
    folder, _, file = name.rpartition("/")
    if _LICENSE_FOLDER.fullmatch(folder):
        return not file.startswith(".")
    return name == CARD or is_license(file)


def read_listing(list_folder: ListFolder, read: Callable[[str], bytes]) -> Listing:
    """List a folder, and read its documents. Those in LICENSES/ and in a pipeline's components count too."""
    sizes = dict(list_folder(""))
    for folder in [name for name, size in sizes.items() if size is None]:
        if _LICENSE_FOLDER.fullmatch(folder) or (PIPELINE_INDEX in sizes and not folder.startswith(".")):
            sizes |= {f"{folder}/{name}": size for name, size in list_folder(f"{folder}/")}
    listing: Listing = dict.fromkeys(sorted(sizes))
    for name, size in sizes.items():
        if size is not None and size <= LARGEST and is_document(name):
            listing[name] = read(name)
    return listing


def local_listing(folder: Path) -> Listing:
    """As `read_listing`, on this machine. It is empty for a folder such as Downloads."""
    if is_personal_folder(folder.resolve()):
        return {}
    return read_listing(
        lambda below: local_entries(folder, below, ()), lambda name: (folder / name).read_bytes()
    )


def documents_in(listing: Listing) -> dict[str, bytes]:
    """All the documents of a listing, by name."""
    return {name: content for name, content in listing.items() if content is not None}


def model_documents(listing: Listing) -> dict[str, bytes]:
    """The documents that belong to a model in this folder."""
    documents = documents_in(listing)
    if _holds_code(listing):
        return {name: content for name, content in documents.items() if _NAMES_THE_MODEL.search(name)}
    return documents


def is_model_folder(listing: Listing) -> bool:
    """Whether the folder is a model's, so that its licence also covers the weights in its subfolders."""
    return (_has_mark(listing) or _states_license(listing)) and not _holds_code(listing)


def _holds_code(listing: Listing) -> bool:
    if not PROJECT_FILES.isdisjoint(listing):
        # A project may be set up inside a model's folder, and a model's repository may hold a package.
        return not (_has_mark(listing) and _states_license(listing))
    is_checkout = not _CHECKOUT_FILES.isdisjoint(listing) and any(name.endswith(".py") for name in listing)
    return is_checkout and not (_has_mark(listing) or _states_license(listing))


def _has_mark(listing: Listing) -> bool:
    return not MODEL_MARKS.isdisjoint(listing)


def _states_license(listing: Listing) -> bool:
    """Whether its README is a card for the Hub that names a licence."""
    front_matter = split_card(listing.get(CARD) or b"").front_matter
    return re.search(r"^license *:", front_matter, re.MULTILINE) is not None
