import json
import subprocess
import sys

import pytest
from checkpoints.tiny_runs import evaluations, write_state

from trainlab.cli import main


@pytest.fixture
def run(tmp_path):
    records = evaluations(loss=[float("nan"), 0.2, 0.4])
    best = {"best_metric": 0.2, "best_model_checkpoint": "out/checkpoint-20"}
    write_state(tmp_path / "checkpoint-20", records[:2], **best)
    write_state(tmp_path / "checkpoint-30", records, **best)
    return tmp_path


def test_a_healthy_run_names_its_best_step(run, capsys):
    assert main(["check", str(run)]) == 0
    assert "step 20" in capsys.readouterr().out


def test_an_error_finding_exits_with_one_and_strict_json(run, capsys):
    (run / "checkpoint-40").mkdir()
    assert main(["check", str(run), "--json"]) == 1
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert report["findings"][0]["code"] == "checkpoint-incomplete"


def test_html_goes_to_a_file(run):
    page = run / "report.html"
    assert main(["check", str(run), "--html", str(page)]) == 0
    assert "best-checkpoint" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["missing", "empty", "cut.json"])
def test_bad_input_exits_with_two_and_one_line(tmp_path, capsys, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.json").write_text('{"log_history": [')
    assert main(["check", str(tmp_path / name)]) == 2
    output = capsys.readouterr()
    (line,) = output.err.splitlines()
    assert name in line
    assert output.out == ""


def test_the_package_runs_as_a_module():
    command = [sys.executable, "-m", "trainlab", "check", "--help"]
    assert "RUN_DIR" in subprocess.check_output(command, text=True)
