import os
import runpy
import tempfile
from pathlib import Path

from weightsmith.telemetry import turn_off_telemetry

STARTUP = Path(__file__).parent / "startup"

turn_off_telemetry()
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
# Ultralytics saves its settings when it is imported.
_settings = tempfile.TemporaryDirectory()
os.environ["YOLO_CONFIG_DIR"] = _settings.name
