import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SCRIPT = """
import sys, numpy, onnx, bridge
assert bridge.__file__.startswith(sys.argv[1])
text = '<ir_version: 10, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
bridge.export_and_build(onnx.parser.parse_model(text), output_dir="bundle")
print(bridge.load("bundle", "onnxruntime")(numpy.ones(2, "float32")))
"""


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.slow
def test_the_package_works_from_a_git_url_outside_the_checkout(tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--wheel-dir", tmp_path, f"git+{ROOT.as_uri()}"], check=True)
    [wheel] = tmp_path.glob("onnx_bridge-*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")

    command = [sys.executable, "-c", SCRIPT, tmp_path / "site"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == "[-1. -1.]"
    [entry_points] = (tmp_path / "site").glob("*.dist-info/entry_points.txt")
    assert "onnx-bridge = bridge.cli:main" in entry_points.read_text()
