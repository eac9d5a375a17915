import re
from pathlib import Path

from pair import torchrun

MANUAL = Path(__file__).parents[3] / "docs/python.md"


def test_the_manuals_snippets_run(need, tmp_path):
    need("torch")
    script = tmp_path / "manual.py"
    script.write_text("\n".join(re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(), re.DOTALL | re.MULTILINE)))
    ran = torchrun(script)
    assert (ran.returncode, ran.stdout.count("pinned_pages")) == (0, 2)
