"""The entry point, which needs no SGLang to refuse one."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys
from importlib.metadata import entry_points

(entry,) = entry_points(group="sglang.srt.plugins", name="disagg")
register = entry.load()
sys.modules[register.__module__].version = lambda package: "0.5.9"
register()
assert not {"torch", "sglang"} & sys.modules.keys()
"""


def launch(*flags):
    return subprocess.run([sys.executable, "-c", PROGRAM, *flags], check=False, capture_output=True, text=True)


@pytest.mark.parametrize(
    "flags", [["--disaggregation-transfer-backend", "disagg"], ["--disaggregation-transfer-backend=disagg"]]
)
def test_an_untested_release_ends_the_launcher_by_name(flags):
    ran = launch(*flags)
    assert (ran.returncode, ran.stderr) == (1, "disagg does not support SGLang 0.5.9; install 1.0.1\n")


@pytest.mark.parametrize("flags", [["--disaggregation-transfer-backend", "nixl"], ["--served-model-name", "disagg"]])
def test_it_leaves_a_server_with_another_back_end_alone(flags):
    ran = launch(*flags)
    assert (ran.returncode, ran.stderr) == (0, "")
