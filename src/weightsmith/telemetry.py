"""Third parties' telemetry, which is off unless the user has set its variable.

Importing Weightsmith sets these, so they hold before any of the libraries is imported, and every
process that we start inherits them. A new toolchain adds its line here and in docs/reference/trust.md.
"""

import os

OPT_OUTS = {
    "ORT_DISABLE_TELEMETRY": "1",
    # Also for transformers, timm and whatever else goes through the Hub's client.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # datasets, which llm-compressor uses, reports each data set that it loads.
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    # Ultralytics has no variable for analytics alone. This one still lets it download weights.
    "YOLO_OFFLINE": "true",
}


def turn_off_telemetry() -> None:
    """Set each variable in `OPT_OUTS` that the user has not set."""
    for name, value in OPT_OUTS.items():
        os.environ.setdefault(name, value)
