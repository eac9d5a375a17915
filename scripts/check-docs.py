#!/usr/bin/env python3
"""Checks the manual, which is every Markdown file of the repository.

`links` checks that links, anchors and the files named in backticks exist, that excerpts equal their source, and that a
test runs each Rust block. It takes a moment, and needs only Python.

`run` clones the last commit, and runs every shell block there. A page's blocks run in order in one shell, in a network
that has only loopback. It needs Rust, iproute2, curl, and the right to make namespaces. The Rust and Python blocks are
tests, which the shell blocks of README.md and docs/contributing.md start.

A word after a block's language says how to treat it:

    online          It downloads or builds. It runs with the network, in a shell of its own, before the page's others.
    needs=NAME      It runs in the Python environment that --environment gives for NAME, and is skipped without one.
                    scripts/docs/NAME.sh, if there is one, first adapts its commands to the CPU.
    skip="REASON"   It cannot run here.
    from=FILE       It is an excerpt of that file.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

SHELLS = ("sh", "bash", "shell", "console")
OPTIONS = ("online", "needs", "skip", "from")
RUST_TESTS = "tests/src/lib.rs"
# The other pages use what these install.
FIRST_PAGES = ("README.md", "docs/installing.md")
SECONDS_FOR_A_SHELL = 3600

FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
CODE = re.compile(r"`([^`\n]+)`")
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)")
HEADING = re.compile(r"^#+ +(.*)$", re.MULTILINE)
SOURCE_PATH = re.compile(r"(\.ci|benches|crates|deploy|docs|examples|fuzz|scripts|tests|[\w-]+/src)/[\w./-]+")


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    options: dict[str, str]
    text: str

    def commands(self) -> str:
        """A console block also has output. Its commands follow a prompt."""
        if self.language != "console":
            return self.text
        return "".join(re.findall(r"^\$ ((?:.*\\\n)*.*\n)", self.text, re.MULTILINE))


class Page:
    def __init__(self, root: Path, name: str) -> None:
        self.name = name
        self.path = root / name
        text = self.path.read_text()
        self.prose = FENCE.sub(lambda fence: "\n" * fence[0].count("\n"), text)
        self.blocks = []
        for fence in FENCE.finditer(text):
            language, *words = shlex.split(fence[2]) or [""]
            options = {key: value for key, _, value in (word.partition("=") for word in words)}
            self.blocks.append(Block(self.place(text, fence), language, options, textwrap.dedent(fence[3])))

    def place(self, text: str, found: re.Match[str]) -> str:
        line = text.count("\n", 0, found.start()) + 1
        return f"{self.name}:{line}"

    def anchors(self) -> set[str]:
        """As GitHub makes them."""
        seen: Counter[str] = Counter()
        anchors = set()
        for heading in HEADING.findall(self.prose):
            anchor = re.sub(r"[^\w -]", "", LINK.sub("", heading).lower()).replace(" ", "-")
            anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
            seen[anchor] += 1
        return anchors


def read_pages(root: Path) -> list[Page]:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.md"]
    names = subprocess.check_output(listing, cwd=root, text=True).splitlines()
    in_order = sorted(names, key=lambda name: (name not in FIRST_PAGES, name))
    return [Page(root, name) for name in in_order if (root / name).exists()]


def broken_links(page: Page, anchors: dict[Path, set[str]]) -> Iterator[str]:
    prose = CODE.sub("code", page.prose)
    for link in LINK.finditer(prose):
        if re.match(r"\w+:", link[1]):
            continue
        file, _, anchor = unquote(link[1]).partition("#")
        target = (page.path.parent / file).resolve() if file else page.path
        if not target.exists():
            yield f"{page.place(prose, link)}: there is no {file}"
        elif anchor and anchor not in anchors.get(target, ()):
            yield f"{page.place(prose, link)}: {file or 'this page'} has no heading #{anchor}"


def missing_files(page: Page, root: Path) -> Iterator[str]:
    for code in CODE.finditer(page.prose):
        name = code[1].split(" ")[0]
        folders = root, root / "crates", page.path.parent
        if SOURCE_PATH.fullmatch(name) and not any((folder / name).exists() for folder in folders):
            yield f"{page.place(page.prose, code)}: there is no {name}"


def unchecked_blocks(page: Page, root: Path) -> Iterator[str]:
    for block in page.blocks:
        if not block.language:
            yield f"{block.place}: give the block a language, or `text`"
        for option, value in block.options.items():
            if option not in OPTIONS or (option != "online" and not value):
                yield f"{block.place}: `{option}` is no option, or lacks its value; see --help"
        if source := block.options.get("from"):
            if not (root / source).is_file() or unindented(block.text) not in unindented((root / source).read_text()):
                yield f"{block.place}: this is not in {source}"
        elif block.language.startswith("rust"):
            if block.language != "rust" or f'/{page.name}")' not in (root / RUST_TESTS).read_text():
                yield f"{block.place}: no test runs this; mark it as plain `rust`, and list the page in {RUST_TESTS}"
        elif block.language == "python" and block.options:
            yield f"{block.place}: no test runs this; mark it as plain `python`"


def unindented(text: str) -> str:
    return "\n".join(line.strip() for line in text.splitlines())


def check_links(root: Path) -> bool:
    pages = read_pages(root)
    anchors = {page.path: page.anchors() for page in pages}
    problems: list[str] = []
    for page in pages:
        problems += [*broken_links(page, anchors), *missing_files(page, root), *unchecked_blocks(page, root)]
    print(*problems, f"{len(pages)} pages, {len(problems)} problems", sep="\n")
    return not problems


class Runner:
    """Runs blocks in a fresh clone, and counts what became of them."""

    def __init__(self, root: Path, work: Path, environments: dict[str, Path], is_offline: bool) -> None:
        self.work = work
        self.clone = work / "disagg"
        self.environments = environments
        self.is_offline = is_offline
        self.results: Counter[str] = Counter()
        subprocess.run(["git", "-c", "advice.detachedHead=false", "clone", "--quiet", root, self.clone], check=True)

        interfaces = dict.fromkeys(
            ["UCX_NET_DEVICES", "FI_TCP_IFACE", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"], "lo"
        )
        self.variables = os.environ | interfaces
        # In a shared folder, cargo would take the clone's builds for the checkout's, and miss uncommitted changes.
        self.variables.pop("CARGO_TARGET_DIR", None)
        if not is_offline:
            subprocess.run([sys.executable, "-m", "venv", work / "venv"], check=True)
            subprocess.run([work / "venv/bin/pip", "install", "--quiet", "numpy"], check=True)
            self.variables["CARGO_INSTALL_ROOT"] = str(work / "cargo")
            self.variables["PATH"] = f"{work}/venv/bin:{work}/cargo/bin:{os.environ['PATH']}"

    def run_page(self, page: Page) -> None:
        isolated = []
        for block in page.blocks:
            if block.language not in SHELLS:
                continue
            if reason := self.reason_to_skip(block):
                self.report("skipped", block, reason)
            elif "online" in block.options:
                self.run_shell([block], is_online=True)
            else:
                isolated.append(block)
        if isolated:
            self.run_shell(isolated, is_online=False)

    def reason_to_skip(self, block: Block) -> str | None:
        if "online" in block.options and self.is_offline:
            return "it downloads or builds, and --offline was given"
        needed = block.options.get("needs")
        if needed and needed not in self.environments:
            return f"it needs --environment {needed}=FOLDER"
        return block.options.get("skip")

    def run_shell(self, blocks: list[Block], is_online: bool) -> None:
        progress = self.work / "progress"
        progress.write_text("")
        lines = ["set -e"] if is_online else ["set -e", "ip link set lo up", "export HF_HUB_OFFLINE=1"]
        for name in sorted({block.options["needs"] for block in blocks if "needs" in block.options}):
            lines.append(f"PATH={shlex.quote(str(self.environments[name] / 'bin'))}:$PATH")
            if (self.clone / f"scripts/docs/{name}.sh").exists():
                lines.append(f". scripts/docs/{name}.sh")
        for block in blocks:
            # `set -e` lets a list such as `a && b` fail, so the status is tested too.
            lines += [block.commands(), "[ $? = 0 ]", f"echo passed >>{shlex.quote(str(progress))}"]
        script = self.work / "blocks.sh"
        script.write_text("\n".join(lines))

        # In a namespace of their own, the servers that a page starts end with its shell.
        namespaces = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
        command = ["timeout", "--signal=KILL", str(SECONDS_FOR_A_SHELL), *([] if is_online else namespaces)]
        log = self.work / "log"
        with log.open("w") as output:
            subprocess.run(
                [*command, "bash", script],
                cwd=self.clone,
                env=self.variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                check=False,
            )

        passed = len(progress.read_text().splitlines())
        for block in blocks[:passed]:
            self.report("passed", block)
        if passed < len(blocks):
            self.report("FAILED", blocks[passed], log.read_text(errors="replace")[-4000:])
        for block in blocks[passed + 1 :]:
            self.report("skipped", block, "an earlier block of its page failed")

    def report(self, result: str, block: Block, detail: str = "") -> None:
        self.results[result] += 1
        first_line = block.commands().partition("\n")[0]
        print(f"{result:8}{block.place}: {first_line[:80]}", flush=True)
        if detail:
            print(textwrap.indent(detail, " " * 12), flush=True)


def run_blocks(root: Path, flags: argparse.Namespace) -> bool:
    environments = {name: Path(folder).absolute() for name, folder in flags.environment}
    with tempfile.TemporaryDirectory() as work:
        runner = Runner(root, Path(work), environments, flags.offline)
        pages = read_pages(runner.clone)
        if unknown := set(flags.pages) - {page.name for page in pages}:
            sys.exit(f"the last commit has no page {', '.join(sorted(unknown))}")
        for page in pages:
            if page.name in flags.pages or not flags.pages:
                runner.run_page(page)
    print(", ".join(f"{runner.results[result]} {result.lower()}" for result in ("passed", "skipped", "FAILED")))
    return not runner.results["FAILED"]


def name_and_folder(text: str) -> tuple[str, str]:
    name, _, folder = text.partition("=")
    if not Path(folder, "bin/python").exists():
        raise argparse.ArgumentTypeError(f"{text!r} is not a name, `=` and the folder of a Python environment")
    return name, folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    checks = parser.add_subparsers(dest="check", required=True)
    checks.add_parser("links")
    run = checks.add_parser("run")
    run.add_argument("pages", nargs="*", help="only these pages, such as docs/vllm.md")
    run.add_argument(
        "--environment",
        action="append",
        default=[],
        type=name_and_folder,
        metavar="NAME=FOLDER",
        help="an environment that has the disagg package: for vllm or torch, one that check-vllm.sh has made, "
        "and for sglang the one that check-sglang.sh has made",
    )
    run.add_argument(
        "--offline",
        action="store_true",
        help="skip the blocks that download or build, and use the `disagg` and `python` that are on the PATH",
    )
    flags = parser.parse_args()
    root = Path(__file__).resolve().parents[1]
    has_passed = check_links(root) if flags.check == "links" else run_blocks(root, flags)
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
