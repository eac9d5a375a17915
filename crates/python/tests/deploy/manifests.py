"""Renders the manifests as an operator would, and finds things in them."""

import os

import pytest

if not os.environ.get("DISAGG_TEST_DEPLOY"):
    pytest.skip("these need namespaces and tools of their own; run scripts/check-deploy.sh", allow_module_level=True)

import shutil
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

ROOT = Path(__file__).parents[4]
DEPLOY = ROOT / "deploy"
COMPONENTS = [(), ("rdma",), ("same-node",), ("rdma", "same-node")]


def output_of(*command, stdin=None):
    ran = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True, check=False, timeout=120)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@cache
def rendered(*components):
    """The YAML, with these components' lines uncommented."""
    with TemporaryDirectory() as folder:
        shutil.copytree(DEPLOY / "kubernetes", folder, dirs_exist_ok=True)
        file = Path(folder, "kustomization.yaml")
        for component in components:
            assert f"# - {component}\n" in file.read_text()
            file.write_text(file.read_text().replace(f"# - {component}\n", f"- {component}\n"))
        return output_of("kubectl", "kustomize", folder)


def objects_in(text):
    return list(yaml.safe_load_all(text))


class Manifests:
    def __init__(self, *components):
        self.objects = objects_in(rendered(*components))
        self.namespace = self.objects[0]["metadata"]["namespace"]

    def of_kind(self, kind):
        return [found for found in self.objects if found["kind"] == kind]

    def named(self, kind, name):
        (found,) = [found for found in self.of_kind(kind) if found["metadata"]["name"] == name]
        return found

    def template(self, deployment):
        return self.named("Deployment", deployment)["spec"]["template"]
