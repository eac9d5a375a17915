"""The `disagg` command that the package installs."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from pair import PATIENCE

import disagg

SCRIPT = [str(Path(sysconfig.get_path("scripts")) / "disagg")]
MODULE = [sys.executable, "-m", "disagg"]
BENCH = ["bench", "--memory", "host", "--model", "smollm2-135m", "--tokens", "64", "--gen", "tp2"]


def run(*line, **options):
    return subprocess.run(line, check=False, capture_output=True, text=True, timeout=PATIENCE, **options)


@pytest.mark.parametrize("program", [SCRIPT, MODULE], ids=["script", "module"])
def test_a_benchmark_starts_its_ranks_from_the_package(program):
    ended = run(*program, *BENCH, "--json")
    assert (ended.returncode, ended.stderr) == (0, "")
    assert json.loads(ended.stdout)["verified"]


def test_the_ranks_do_not_take_a_namesake_in_the_working_folder_for_the_package(tmp_path):
    (tmp_path / "disagg.py").write_text("raise SystemExit('this is the script of a user')")
    ended = run(*SCRIPT, "doctor", "--memory", "host", "--transport", "tcp", "--json", cwd=tmp_path)
    assert ended.returncode == 0, ended
    assert json.loads(ended.stdout)["transports"][0]["works"]


def test_the_exit_status_and_the_version_are_the_commands():
    assert run(*SCRIPT, "--version").stdout == f"disagg {disagg.__version__}\n"
    assert json.loads(run(*SCRIPT, "plan", "--tokens", "8K", "--json").stdout)["bytes"] == 1 << 30
    assert run(*SCRIPT, "plan", "--model", "nonesuch").returncode == 2
    without_ucx = os.environ | {"DISAGG_UCX_LIBRARY": "/nonesuch.so"}
    assert run(*SCRIPT, "doctor", "--memory", "host", "--transport", "ucx", env=without_ucx).returncode == 1


def test_a_closed_pipe_is_no_failure():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        assert subprocess.call([*SCRIPT, *BENCH, "--verbose"], stdout=closed, stderr=closed, timeout=PATIENCE) == 0


def test_ctrl_c_ends_a_benchmark_at_once():
    # A shell starts its background jobs with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    bench = subprocess.Popen([*SCRIPT, *BENCH, "--requests", "1M", "--verbose"], stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, before)
    try:
        assert any("moving and checking requests" in line for line in bench.stderr)
        bench.send_signal(signal.SIGINT)
        # The ranks share the pipe, so it ends only once they have gone too.
        bench.communicate(timeout=PATIENCE)
        assert bench.returncode == -signal.SIGINT
    finally:
        bench.kill()
