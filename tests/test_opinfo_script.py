import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "scripts" / "opinfo"


def test_a_refusal_in_a_batch_costs_its_own_samples_and_the_file_resumes(tmp_path):
    results = tmp_path / "results.jsonl"
    earlier = {"key": ["sign", "float32", 0], "outcome": "wrong", "detail": "", "other_values": {}}
    results.write_text(json.dumps(earlier) + "\n")
    settings = ["--first", "1", "--types", "float32", "--jobs", "1", "--results", results]
    command = [sys.executable, SCRIPT, "^(sign|frexp|floor_divide)$", *settings]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 1, run.stderr
    assert "float32: of 3 operators, 1 right, 1 refused, 1 wrong, 0 crashed" in run.stdout
    assert "wrong on other values: 0 samples" in run.stdout
