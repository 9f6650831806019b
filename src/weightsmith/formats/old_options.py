"""Translates an artifact's options, as an older release recorded them, into those of this version."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# These versions published files that now fail. Reproducing one asks only whether it has the same bytes.
_LENIENT_VERSIONS = ("0.1.", "0.2.", "0.3.", "0.4.", "0.5.")
_LATER_FAILURES = (
    "empty-tensors",
    "masks-not-applied",
    "merge-unchecked",
    "state-left-out",
    "tied-name-missing",
    "unfolded-scales",
    "untied-head",
)


class UpgradedOptions(NamedTuple):
    """Options that this version accepts, and whether they still give the same file."""

    options: dict[str, Any]
    # The feature that wrote the file, if this version lacks it. The options then give another file.
    removed_feature: str | None = None


def upgrade_options(recorded: Mapping[str, Any], version: str, kind: str = "") -> UpgradedOptions:
    """Upgrade the options of one artifact in a release that Weightsmith `version` made for this `kind`."""
    options = dict(recorded)
    is_before_drop_metadata = options.get("format") == "safetensors" and "drop_metadata" not in options
    if is_before_drop_metadata and options.get("metadata") != "keep":
        # The source's header metadata used to be left out.
        options["drop_metadata"] = ["*"]
    if options.get("format") == "native" and kind == "transformers":
        # Such a folder used to have one file, however large.
        options.setdefault("shard_size", 10**15)
    is_lenient = version.startswith(_LENIENT_VERSIONS)
    if is_lenient and isinstance(check := options.get("check"), dict):
        options["check"] = check | {
            "accept": list(dict.fromkeys([*check.get("accept", ()), *_LATER_FAILURES]))
        }
    if options.get("format") != "onnx":
        return UpgradedOptions(options)

    # Version 0.2 could choose onnxruntime's dynamic quantizer in place of ours.
    quantizer = options.pop("quantizer", None)
    if version.startswith("0.1."):
        # Version 0.1 had only that quantizer, and only signed activations.
        quantizer = "onnxruntime"
        if options.get("quantize") == "static":
            options["activations"] = "int8"
    if options.get("quantize") == "dynamic" and quantizer == "onnxruntime":
        return UpgradedOptions(options, "onnxruntime's dynamic quantizer")
    return UpgradedOptions(options)
