"""scripts/check-docs.py, on small repositories with planted mistakes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "scripts/check-docs.py"


def check(folder, readme, *arguments):
    files = {"README.md": readme, "docs/other.md": "# The `other` page\n", "tests/src/lib.rs": "fn main() {}\n"}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "scripts").mkdir()
    script = shutil.copy(SCRIPT, folder / "scripts")
    for command in ["init", "-q"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-qm."]:
        subprocess.run(["git", *command], cwd=folder, check=True)
    return subprocess.run([sys.executable, script, *arguments], check=False, capture_output=True, text=True)


@pytest.fixture
def namespaces():
    probe = "unshare --map-root-user --net --pid --mount-proc --fork ip link set lo up"
    if subprocess.run(probe, shell=True, check=False, capture_output=True).returncode:
        assert not os.environ.get("DISAGG_REQUIRE_NETNS"), "this user cannot make namespaces"
        pytest.skip("this user cannot make namespaces")


def test_a_sound_page_passes(tmp_path):
    readme = "# Top\n[a](docs/other.md#the-other-page) [b](#top) `docs/other.md`\n```rust from=tests/src/lib.rs\nfn main() {}\n```\n"
    assert check(tmp_path, readme, "links").returncode == 0


@pytest.mark.parametrize(
    ("readme", "complaint"),
    [
        ("[a](docs/gone.md)", "README.md:1: there is no docs/gone.md"),
        ("\n[a](docs/other.md#gone)", "README.md:2: docs/other.md has no heading #gone"),
        ("```sh\n# gone\n```\n[a](#gone)", "README.md:4: this page has no heading #gone"),
        ("`scripts/gone.sh quick`", "there is no scripts/gone.sh"),
        ("```\nls\n```", "give the block a language"),
        ("```sh skip\nls\n```", "lacks its value"),
        ("```rust\nfn main() {}\n```", "no test runs this"),
        ("```rust from=tests/src/lib.rs\nfn other() {}\n```", "this is not in tests/src/lib.rs"),
    ],
)
def test_a_mistake_is_named(tmp_path, readme, complaint):
    ran = check(tmp_path, readme, "links")
    assert ran.returncode == 1 and complaint in ran.stdout, ran.stdout


def test_blocks_share_a_shell_with_only_loopback_and_skipped_ones_give_their_reason(tmp_path, namespaces):
    readme = """
```sh
file=docs/other.md
```
```console
$ test -f "$file" && test "$(ip -o link show up | wc -l)" = 1
output, which is no command
```
```sh skip="needs a cluster"
false
```
```sh needs=vllm
false
```
"""
    ran = check(tmp_path, readme, "run", "--offline")
    assert ran.returncode == 0 and "2 passed, 2 skipped, 0 failed" in ran.stdout, ran.stdout
    assert "needs a cluster" in ran.stdout and "--environment vllm=" in ran.stdout


@pytest.mark.parametrize("commands", ["false\ntrue", "false && true", "exit 0"])
def test_a_block_that_fails_or_stops_short_fails_the_run(tmp_path, namespaces, commands):
    ran = check(tmp_path, f"```sh\n{commands}\n```\n", "run", "--offline")
    assert ran.returncode == 1 and "0 passed, 0 skipped, 1 failed" in ran.stdout, ran.stdout
