import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples/step_loop.py"


def run(script):
    return subprocess.run([sys.executable, script], check=False, capture_output=True, text=True, timeout=300)


def test_the_step_loop_moves_every_byte_and_gets_every_block_back():
    ran = run(EXAMPLE)
    assert ran.returncode == 0, ran.stderr
    lengths = {1: 100, 2: 1, 3: 250, 5: 48, 6: 333, 7: 77, 8: 200}
    expected = [f"request {id}: every byte is right, for a prompt of length {length}" for id, length in lengths.items()]
    expected += ["request 4: ended with CancelledError"]
    expected += [f"{side} rank {rank}: all 24 blocks are free" for side in ("prefill", "decode") for rank in (0, 1)]
    assert sorted(ran.stdout.splitlines()) == sorted(expected)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("Pages(len(prompt), [task.blocks])", "Pages(len(prompt), [task.blocks[::-1]])", "has wrong bytes"),
        ("self.cache.free(task.blocks)", "self.cache.free(task.blocks[task.request.id == 2 :])", "a block was lost"),
    ],
)
def test_the_step_loops_checks_notice_a_mistake(tmp_path, right, wrong, complaint):
    script = tmp_path / "wrong.py"
    script.write_text(EXAMPLE.read_text().replace(right, wrong))
    ran = run(script)
    assert ran.returncode == 1 and complaint in ran.stderr, ran.stderr
