"""The driver of scripts/gpu_check.sh, with stand-ins for its parts."""

import os
import subprocess
import sys
import zipfile

import gpu_check
import pytest

from tests.helpers import ROOT


def test_one_failure_or_hang_does_not_hide_the_rest(tmp_path, monkeypatch):
    programs = {
        "crash": "import os; print('last words'); os.abort()",
        "hang": "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(100)",
        "no fp8": "raise SystemExit(3)",
        "fine": "print('12 tokens/s')",
    }
    parts = [gpu_check.Part(name, 3, ["-c", program]) for name, program in programs.items()]
    monkeypatch.setattr(gpu_check, "parts", lambda *_: parts)
    monkeypatch.setattr(gpu_check, "LEAST_USEFUL_SECONDS", 1)
    monkeypatch.setattr(sys, "argv", ["", "--rehearse", "--output", str(tmp_path)])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="True"):
        gpu_check.main()
    report = (tmp_path / "report.md").read_text()
    rows = "| crash | FAILED |", "| hang | stopped at its time limit |", "| no fp8 | cannot run", "| fine | passed |"
    assert [text for text in (*rows, "last words\n", "12 tokens/s\n") if text not in report] == []


def test_wheels_are_used_without_being_installed_and_no_card_is_an_error(tmp_path):
    with zipfile.ZipFile(tmp_path / "omegaconf-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("omegaconf/__init__.py", "import brought_along")

    def check(wheels):
        environment = os.environ | {"PYTHON": sys.executable, "WHEELS": str(wheels), "CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run([ROOT / "scripts/gpu_check.sh"], env=environment, capture_output=True, text=True)

    assert "cannot import brought_along; bring its wheel along" in check(tmp_path).stderr
    without_a_card = check(tmp_path / "none")
    assert without_a_card.returncode == 1 and without_a_card.stderr.endswith("or pass --rehearse\n")
