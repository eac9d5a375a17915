#!/usr/bin/env python3
"""Fails if the promised Rust API has broken since the last release. It needs that commit in the clone's history.

cargo-semver-checks does not follow a re-export into another crate, and most promised types are such re-exports. So it
is given rustdoc's JSON of each promised crate with the internal crates merged in, of which it checks what can be
imported. It compares no types either, so those of functions and fields are compared here.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

RELEASE = "b3e2b6c"
TOOL_VERSION = "0.51.0"
PROMISED = ["disagg_transceiver", "disagg_testkit"]
INTERNAL = ["disagg_core", "disagg_memory", "disagg_transport"]

ROOT = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "semver"
TOOL_ROOT = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "disagg" / f"semver-{TOOL_VERSION}"
TOOL = TOOL_ROOT / "bin/cargo-semver-checks"

# The keys under which rustdoc writes an item's id, or a list of them.
ID_KEYS = {"id", "root", "items", "impls", "implementations", "fields", "variants", "tuple"}

Json = Any


def install_tool() -> None:
    """Unoptimised, it builds several times faster, and it is kept for later runs."""
    if not TOOL.exists():
        install = ["cargo", "install", "--quiet", "--locked", "--debug", "--root", str(TOOL_ROOT)]
        environment = os.environ | {"CARGO_PROFILE_DEV_DEBUG": "0", "CARGO_INCREMENTAL": "0"}
        subprocess.run([*install, f"cargo-semver-checks@{TOOL_VERSION}"], env=environment, check=True)


def document(tree: Path, **variables: str) -> dict[str, Json]:
    """rustdoc's JSON of each crate, without what is private or hidden."""
    files = {crate: TARGET / "doc" / f"{crate}.json" for crate in PROMISED + INTERNAL}
    for file in files.values():
        file.unlink(missing_ok=True)
    # Stable Rust writes JSON only with this switch, which cargo-semver-checks sets too.
    variables |= {"RUSTC_BOOTSTRAP": "1", "RUSTDOCFLAGS": "-Zunstable-options --output-format=json --cap-lints=allow"}
    variables |= {"CARGO_PROFILE_DEV_OPT_LEVEL": "0", "CARGO_PROFILE_DEV_DEBUG": "0", "CARGO_TARGET_DIR": str(TARGET)}
    packages = [f"--package={crate.replace('_', '-')}" for crate in files]
    command = ["cargo", "doc", "--quiet", "--locked", "--no-deps", "--all-features", *packages]
    subprocess.run(command, cwd=tree, env=os.environ | variables, check=True)
    return {crate: json.loads(file.read_bytes()) for crate, file in files.items()}


def document_release(folder: Path) -> dict[str, Json]:
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if archive.returncode:
        sys.exit(f"This clone lacks the release, {RELEASE}. If it is shallow, run `git fetch --unshallow`.")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    # A wrapper makes cargo keep this tree's crates apart from today's, while the two share their dependencies.
    return document(folder, RUSTC_WORKSPACE_WRAPPER="env")


def renumber(value: Json, new_id: Callable[[int], int], key: str = "") -> Json:
    if isinstance(value, dict):
        return {} if key == "links" else {name: renumber(item, new_id, name) for name, item in value.items()}
    if isinstance(value, list):
        return [renumber(item, new_id, key) for item in value]
    return new_id(value) if key in ID_KEYS and isinstance(value, int) else value


def merge(crates: dict[str, Json], promised: str) -> Json:
    """One crate that has the internal crates' items as its own."""
    merged = crates[promised] | {"index": {}, "paths": {}, "external_crates": {}}
    item_ids: dict[object, int] = {}
    crate_ids = dict.fromkeys([promised, *INTERNAL], 0)
    for name in [promised, *INTERNAL]:
        crate = crates[name]

        def new_id(old: int, crate: Json = crate, name: str = name) -> int:
            # Crates agree on an item's path. What has no path belongs to one crate alone.
            summary = crate["paths"].get(str(old))
            key = (summary["kind"], *summary["path"]) if summary else (name, old)
            return item_ids.setdefault(key, len(item_ids))

        origins = {0: 0}
        for number, external in crate["external_crates"].items():
            origins[int(number)] = new = crate_ids.setdefault(external["name"], len(crate_ids))
            if new:
                merged["external_crates"][str(new)] = external
        for table in ("index", "paths"):
            for old, entry in crate[table].items():
                key = str(new_id(int(old)))
                # A crate also lists some items of others, but only the owner's entry is whole.
                if entry["crate_id"] == 0 or key not in merged[table]:
                    merged[table][key] = renumber(entry, new_id) | {"crate_id": origins[entry["crate_id"]]}
        if name == promised:
            merged["root"] = new_id(crate["root"])
    return merged


def signatures(crate: Json, item_id: int, path: str) -> Iterator[tuple[str, Json]]:
    """The types of every function, field, constant and alias at or below `path`."""
    item = crate["index"][str(item_id)]
    ((kind, inner),) = item["inner"].items()
    match kind:
        case "function":
            inputs = [type for _, type in inner["sig"]["inputs"]]
            yield path, plain(crate, [inputs, inner["sig"]["output"], inner["generics"], inner["header"]["is_async"]])
        case "struct_field":
            yield path, plain(crate, inner)
        case "constant" | "assoc_const" | "type_alias" | "static":
            yield path, plain(crate, inner["type"])
        case _:
            for name, member in members(crate, inner):
                yield from signatures(crate, member, f"{path}::{name}")


def listed_ids(value: Json, key: str = "") -> Iterator[int]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from listed_ids(item, name)
    elif isinstance(value, list) and key in ID_KEYS:
        yield from (item for item in value if isinstance(item, int))


def members(crate: Json, inner: Json) -> Iterator[tuple[str, int]]:
    """What a module, type or trait holds, but not the traits that it implements."""
    index = crate["index"]
    for member in listed_ids(inner):
        item = index[str(member)]
        if (block := item["inner"].get("impl")) is not None:
            if block["trait"] is None:
                yield from members(crate, {"items": block["items"]})
        elif (use := item["inner"].get("use")) is not None:
            target = crate["paths"].get(str(use["id"]))
            is_third_party = target is not None and not target["path"][0].startswith("disagg")
            if str(use["id"]) in index and not use["is_glob"]:
                yield use["name"], use["id"]
            elif not is_third_party:
                sys.exit(f"Cannot follow the re-export of {use['source']}. Is it a glob, or not from {INTERNAL}?")
        else:
            yield item["name"], member


def plain(crate: Json, value: Json) -> Json:
    """A type by its bare names, so that what it mentions may move between modules and crates."""
    if isinstance(value, list):
        return [plain(crate, item) for item in value]
    if not isinstance(value, dict):
        return value
    if "id" in value and "path" in value:
        summary = crate["paths"].get(str(value["id"]))
        return [summary["path"][-1] if summary else value["path"], plain(crate, value["args"])]
    return {key: plain(crate, item) for key, item in value.items()}


def is_kept(name: str, released: Json, current: Json, folder: Path) -> bool:
    command: list[str | Path] = [TOOL, "semver-checks", "--release-type=minor"]
    for side, crate in {"baseline": released, "current": current}.items():
        (folder / f"{side}.json").write_text(json.dumps(crate))
        command += [f"--{side}-rustdoc", folder / f"{side}.json"]
    passed = subprocess.run(command, check=False).returncode == 0

    before, after = (dict(signatures(crate, crate["root"], name)) for crate in (released, current))
    changed = [path for path in before if after.get(path) != before[path]]
    for path in changed:
        print(f"{path} {'has changed its types' if path in after else 'is gone'}", file=sys.stderr)
    print(f"{name}: {len(before) - len(changed)} of {len(before)} signatures are as in {RELEASE}", file=sys.stderr)
    return passed and not changed


def main() -> int:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    install_tool()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        released = document_release(folder)
        current = document(ROOT)
        kept = [is_kept(name, merge(released, name), merge(current, name), folder) for name in PROMISED]
    return 0 if all(kept) else 1


if __name__ == "__main__":
    sys.exit(main())
