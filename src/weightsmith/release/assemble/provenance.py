"""An in-toto statement with SLSA's provenance v1. Its optional times and ids are left out."""

from typing import Any
from urllib.parse import quote

from weightsmith.release.manifest import File, Release
from weightsmith.schema.source import is_url

BUILD_TYPE = "urn:weightsmith:release:v1"
BUILDER = "urn:weightsmith:doit"


def provenance(release: Release) -> dict[str, Any]:
    inputs = [model.inputs for model in release.models.values()]
    files = sorted({file for each in inputs for file in (*each.sources, *each.code, *each.data)})
    libraries = sorted({(name, str(version)) for each in inputs for name, version in each.libraries.items()})
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [_resource(file) for file in release.files_of_artifacts()],
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": BUILD_TYPE,
                "externalParameters": {
                    "version": release.version,
                    "tasks": [
                        f"{name}:{each}" for name, model in release.models.items() for each in model.artifacts
                    ],
                    "overrides": release.overrides,
                    "importRoots": release.import_roots,
                    "recipes": {name: model.recipe for name, model in release.models.items()},
                },
                "resolvedDependencies": [*map(_resource, files), *(_package(*each) for each in libraries)],
            },
            "runDetails": {"builder": {"id": BUILDER, "version": {"weightsmith": release.weightsmith}}},
        },
    }


def _resource(file: File) -> dict[str, Any]:
    return {"uri" if is_url(file.path) else "name": file.path, "digest": {"sha256": file.sha256}}


def _package(name: str, version: str) -> dict[str, Any]:
    # A library's name may be followed by a space and the place where it is installed.
    bare = name.partition(" ")[0]
    return {"name": name, "uri": f"pkg:{'generic' if bare == 'python' else 'pypi'}/{bare}@{quote(version)}"}
