#!/usr/bin/env python3
"""Lists the names that disagg promises in docs/surface.txt, or with --check compares the two.

It reads the pages of `cargo doc --workspace --all-features --no-deps`. After a release the list may only grow.
"""

import argparse
import difflib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CRATES = ["disagg_transceiver", "disagg_testkit"]
MEMBER = re.compile(r'id="(?:method|tymethod|structfield|variant|associatedconstant)\.(\w+)"')
NOT_ITS_OWN = re.compile(r'id="(?:deref-methods|trait-impl|synthetic-impl|foreign-impls|implementors)')


def items(docs: Path, crate: str) -> Iterator[str]:
    for link, name in re.findall(
        r'<li><a href="([\w/]+\.\w+\.html)">([\w:]+)', (docs / crate / "all.html").read_text()
    ):
        page = NOT_ITS_OWN.split((docs / crate / link).read_text())[0]
        members = " ".join(sorted(set(MEMBER.findall(page))))
        yield f"{crate}::{name}" + (f": {members}\n" if members else "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the list is out of date, and write nothing")
    docs, listing = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "doc", ROOT / "docs/surface.txt"
    found = sorted(item for crate in CRATES for item in items(docs, crate))
    if not parser.parse_args().check:
        listing.write_text("".join(found))
    elif changes := "".join(difflib.unified_diff(listing.read_text().splitlines(keepends=True), found, n=0)):
        sys.exit(f"{changes}The public surface has changed. If that is meant, run scripts/surface.py.")


if __name__ == "__main__":
    main()
