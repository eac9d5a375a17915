"""Does a node's work for the manifests' pods: namespaces, variables, volumes, the user and the network policy.

There is no image, so this machine's programs stand in for it. Resources, seccomp and affinity are not applied.
"""

import itertools
import os
import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

from manifests import output_of

NODE_IP = "192.0.2.1"
IMAGE_UCX = "/opt/ucx"
SECRET_KEY = "cluster"

_numbers = itertools.count(2)


def make_bridge():
    """The tests have a network namespace of their own, so nothing here reaches a real network."""
    assert output_of("ip", "-oneline", "link").count("\n") == 1, "there must be only loopback"
    output_of("ip", "link", "set", "lo", "up")
    output_of("ip", "link", "add", "name", "pods", "up", "type", "bridge")
    output_of("ip", "address", "add", f"{NODE_IP}/24", "dev", "pods")


class Node(ExitStack):
    def __init__(self, manifests, folder):
        super().__init__()
        self.manifests = manifests
        self.folder = folder
        self.pods = []
        self.policies = manifests.of_kind("NetworkPolicy")

    def pod(self, deployment, secrets=("the cluster secret of these tests",)):
        return self._add(Pod(self, deployment, self.manifests.template(deployment), self.manifests.namespace, secrets))

    def stranger(self, namespace):
        """A pod that is not of the manifests."""
        template = {"metadata": {"labels": {}}, "spec": {"containers": [{}]}}
        return self._add(Pod(self, "stranger", template, namespace, ()))

    def _add(self, pod):
        self.pods.append(pod)
        self.enforce_policies()
        return pod

    def enforce_policies(self):
        for pod in self.pods:
            pod.in_network("nft", "-f", "-", stdin=_firewall(pod, self.policies, self.pods))


class Pod:
    def __init__(self, node, name, template, namespace, secrets):
        number = next(_numbers)
        self.node = node
        self.name = f"{name}-{number}"
        self.namespace = namespace
        self.ip = f"192.0.2.{number}"
        self.labels = template["metadata"]["labels"]
        self.spec = template["spec"]
        (self.container,) = self.spec["containers"]
        self.folder = node.folder / self.name
        self.folder.mkdir()
        self.log = self.folder / "log"
        self.variables = self._variables()
        self.mounts = {mount["mountPath"]: self._volume(mount) for mount in self.container.get("volumeMounts", [])}
        self.set_secrets(*secrets)
        self._connect()

    @property
    def command(self):
        words = self.container["command"] + self.container["args"]
        return [re.sub(r"\$\((\w+)\)", lambda name: self.variables[name[1]], word) for word in words]

    def port(self, name):
        (port,) = [port["containerPort"] for port in self.container["ports"] if port["name"] == name]
        return port

    def set_secrets(self, *secrets):
        """Replaces the file in one step, as the kubelet does."""
        for volume in self.spec.get("volumes", []):
            if "secret" in volume:
                new = self.folder / volume["name"] / "new"
                new.write_text("\n".join(secrets))
                new.chmod(volume["secret"].get("defaultMode", 0o644))
                new.replace(new.with_name(SECRET_KEY))

    def in_network(self, *command, stdin=None):
        return output_of("ip", "netns", "exec", self.name, *command, stdin=stdin)

    def start(self, *command, **variables):
        """Runs a command as the pod's container. Its standard error goes to `log`."""
        script = ["mount -t tmpfs -o mode=755 none /run"]
        for path, source in self.mounts.items():
            script += [f"mkdir -p {path}", f"mount --bind {source} {path}"]
        inherited = {name: os.environ[name] for name in ("PATH", "PYTHONPATH")} | {"HOME": self._home()}
        settings = [f"{name}={value}" for name, value in (inherited | self.variables | variables).items()]
        script.append("exec " + shlex.join(map(str, [*self._as_its_user(), "env", "-i", *settings, *command])))
        isolated = ["unshare", "--pid", "--ipc", "--mount-proc", "--kill-child", "sh", "-ec", "\n".join(script)]
        with self.log.open("a") as log:
            process = subprocess.Popen(
                ["ip", "netns", "exec", self.name, *isolated],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=self.folder,
            )
        self.node.enter_context(process)
        self.node.callback(process.kill)
        return process

    def run(self, *command, **variables):
        return self.output(self.start(*command, **variables))

    def output(self, process):
        text = process.communicate(timeout=120)[0]
        assert process.returncode == 0, text + self.log.read_text()
        return text

    def _home(self):
        return _directory(self.folder / "home", 0o777)

    def _as_its_user(self):
        # This machine's Python may lie in root's home. The right to read anything gives no right to write.
        added = self.container.get("securityContext", {}).get("capabilities", {}).get("add", [])
        bounding = ",".join(["-all", "+dac_read_search", *(f"+{name.lower()}" for name in added)])
        context = self.spec.get("securityContext", {})
        identity = f"--reuid={context.get('runAsUser', 0)} --regid={context.get('runAsGroup', 0)} --clear-groups"
        reading = "--inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
        return f"setpriv {identity} --bounding-set={bounding} {reading}".split()

    def _variables(self):
        variables = {}
        for source in self.container.get("envFrom", []):
            variables |= self.node.manifests.named("ConfigMap", source["configMapRef"]["name"])["data"]
        fields = {"status.podIP": self.ip, "metadata.namespace": self.namespace}
        for variable in self.container.get("env", []):
            match variable:
                case {"value": value}:
                    variables[variable["name"]] = value
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    variables[variable["name"]] = fields[path]
                case _:
                    assert variable["valueFrom"]["secretKeyRef"]["optional"]
        return {name: value.replace(IMAGE_UCX, os.environ["DISAGG_TEST_UCX"]) for name, value in variables.items()}

    def _volume(self, mount):
        assert "subPath" not in mount, "the kubelet would never update it"
        (volume,) = [volume for volume in self.spec["volumes"] if volume["name"] == mount["name"]]
        if "hostPath" in volume:
            return _directory(self.node.folder / Path(volume["hostPath"]["path"]).relative_to("/"), 0o755)
        return _directory(self.folder / volume["name"], 0o777 if "emptyDir" in volume else 0o755)

    def _connect(self):
        output_of("ip", "netns", "add", self.name)
        self.node.callback(output_of, "ip", "netns", "delete", self.name)
        output_of(*f"ip link add name {self.name} up master pods type veth peer name eth0 netns {self.name}".split())
        self.in_network("ip", "-batch", "-", stdin=f"link set lo up\nlink set eth0 up\naddr add {self.ip}/24 dev eth0")


def _directory(path, mode):
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(mode)
    return path


def _firewall(pod, policies, pods):
    """A pod that a policy selects takes only what some policy allows, and whatever its node sends."""
    policies = [policy["spec"] for policy in policies if _selects(policy["spec"]["podSelector"], pod.labels)]
    rules = ["iif lo", "ct state established,related", f"ip saddr {NODE_IP}"]
    for policy in policies:
        assert policy["policyTypes"] == ["Ingress"]
        for rule in policy["ingress"]:
            callers = [other for other in pods if any(_admits(peer, other, pod.namespace) for peer in rule["from"])]
            ports = [
                f"{port['protocol'].lower()} dport {port['port']}-{port.get('endPort', port['port'])}"
                for port in rule.get("ports", [])
            ]
            rules += [f"ip saddr {caller.ip} {port}" for caller in callers for port in ports or [""]]
    chain = [f"type filter hook input priority 0; policy {'drop' if policies else 'accept'}"]
    chain += [f"{rule} accept" for rule in rules]
    return "flush ruleset\ntable ip pod {\nchain input {\n" + "\n".join(chain) + "\n}\n}\n"


def _admits(peer, caller, namespace):
    assert set(peer) <= {"podSelector", "namespaceSelector"}
    name = "kubernetes.io/metadata.name"
    own_namespace = {"matchLabels": {name: namespace}}
    in_namespace = _selects(peer.get("namespaceSelector", own_namespace), {name: caller.namespace})
    return in_namespace and _selects(peer.get("podSelector", {}), caller.labels)


def _selects(selector, labels):
    assert set(selector) <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()
