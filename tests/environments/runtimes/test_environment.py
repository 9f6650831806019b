import os
import subprocess


def test_the_second_python_has_litert_and_no_weightsmith(tmp_path):
    asked = (
        "from importlib.util import find_spec as f; print(bool(f('litert_torch')), bool(f('weightsmith')))"
    )
    answer = subprocess.check_output([os.environ["TOOLCHAIN_PYTHON"], "-c", asked], cwd=tmp_path, text=True)
    assert answer.split() == ["True", "False"]
