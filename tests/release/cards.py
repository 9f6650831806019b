"""Reading a card as its consumers do, and running its code."""

import contextlib
import json

from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from weightsmith.engine.publish.manifest import strict_json
from weightsmith.release.card.artifacts import folder_of, snippets_of
from weightsmith.release.card.markup import code_block
from weightsmith.release.overview import ShownArtifact, ShownFile, ShownModel
from weightsmith.storage.paths import files_under


def front_matter(folder):
    return ModelCard.load(folder / "README.md").data.to_dict()


def blocks_in(text, language="python"):
    tokens = MarkdownIt().parse(text)
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def run_blocks(blocks, folder):
    """The variables that each block of Python leaves, when it is run in this folder."""
    results = []
    with contextlib.chdir(folder):
        for block in blocks:
            results.append({})
            exec(block, results[-1])
    return results


def run_card(folder):
    return run_blocks(blocks_in(ModelCard.load(folder / "README.md").text), folder)


def staged_blocks(staged, language="python"):
    """The card's blocks for a staged artifact, to run in `staged.folder.parent`. It saves a second build."""
    job = staged.job
    options = strict_json(job.options) | {"format": job.format, "file": job.file}
    manifest = {"options": options, "details": json.loads(json.dumps(staged.details))}
    files = [ShownFile(name, 0, None) for name in files_under(staged.folder)]
    artifact = ShownArtifact(job.name, options, manifest, files)
    model = ShownModel(job.name, None, None, [], [artifact])
    folder = folder_of(model, artifact, job.spec.kind or {}, staged.folder.parent)
    found = snippets_of(artifact, folder, {"model": job.spec.model})
    return blocks_in("\n".join(line for each in found for line in code_block(*each)), language)


def run_staged(staged):
    """The variables that the card's Python for a staged artifact leaves."""
    results = run_blocks(staged_blocks(staged), staged.folder.parent)
    return {name: value for result in results for name, value in result.items()}
