import re
from pathlib import Path

import pytest
from pair import torchrun

ROOT = Path(__file__).parents[3]


def program_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE))


PAGES = [str(path.relative_to(ROOT)) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]]


@pytest.mark.parametrize("page", [page for page in PAGES if program_of(page)])
def test_a_pages_snippets_run_as_one_program(need, tmp_path, page):
    need("torch")
    script = tmp_path / "manual.py"
    script.write_text(program_of(page) + "\nprint('reached_the_end')")
    ran = torchrun(script)
    assert (ran.returncode, ran.stdout.count("reached_the_end")) == (0, 2)
    if page == "docs/python.md":
        assert ran.stdout.count("pinned_pages") == 2
