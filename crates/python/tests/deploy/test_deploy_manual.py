"""The operator's pages of the manual, against the source and a real API server."""

import base64
import re

from manifests import ROOT, Manifests, output_of
from pods import SECRET_KEY


def source():
    """With each string that is split over lines joined again."""
    files = [*ROOT.glob("crates/*/src/**/*.rs"), *ROOT.glob("crates/python/python/**/*.py")]
    text = "".join(file.read_text().split("#[cfg(test)]\nmod tests {")[0] for file in files)
    return re.sub(r'\\\n\s*|"\n\s*f?"', "", text)


def test_every_message_that_troubleshooting_quotes_is_in_the_source():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    cells = re.findall(r"^\| `([^`]* [^`]*)` \|", page, re.MULTILINE)
    assert len(cells) > 40
    parts = [part.strip() for cell in cells for part in cell.split("…")]
    text = source()
    assert [part for part in parts if part not in text] == []


def test_the_commands_that_deploy_and_rotate_the_secret_work(control_plane, tmp_path):
    blocks = re.findall(r"^```sh.*\n([^`]*)```", (ROOT / "docs/deploying.md").read_text(), re.MULTILINE)
    (deploy,) = [block for block in blocks if "create namespace" in block]
    add, remove = [block for block in blocks if "set_secrets" in block]
    manifests = Manifests()
    (secret,) = [volume["secret"] for volume in manifests.template("decode")["spec"]["volumes"] if "secret" in volume]
    show = f"kubectl -n {manifests.namespace} get secret {secret['secretName']} -o 'jsonpath={{.data.{SECRET_KEY}}}'"
    # The other tests need the namespace too, so it is there already.
    steps = [deploy.removeprefix(f"kubectl create namespace {manifests.namespace}\n"), add, remove]
    script = "".join(f"{{ {step} }} >/dev/null; {show}; echo\n" for step in steps)
    variables = [f"KUBECONFIG={control_plane.config}", f"KUBECACHEDIR={tmp_path}"]
    shown = output_of("env", f"--chdir={ROOT}", *variables, "bash", "-ec", script)

    first, both, last = [base64.b64decode(line).split() for line in shown.splitlines()]
    assert both == first + last
    assert len(set(both)) == 2
