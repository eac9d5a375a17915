"""A real Kubernetes API server, with no nodes. It is the strictest judge of a manifest that works offline."""

import json
import secrets
import subprocess
from contextlib import ExitStack

from manifests import output_of
from pods import NODE_IP
from processes import wait_for

PORT = 6443


class ControlPlane(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self.config = folder / "kubeconfig"
        self._certificate = folder / "apiserver.crt"

    def start(self):
        key = self._folder / "accounts.key"
        output_of("openssl", "genrsa", "-out", key)
        token = secrets.token_hex()
        tokens = self._folder / "tokens.csv"
        tokens.write_text(f"{token},admin,admin,system:masters\n")
        for command in (
            f"set-cluster tests --server=https://{NODE_IP}:{PORT} --certificate-authority={self._certificate}",
            f"set-credentials admin --token={token}",
            "set-context tests --cluster=tests --user=admin",
            "use-context tests",
        ):
            self.kubectl("config", *command.split())
        self._start(f"etcd --data-dir={self._folder}/etcd")
        server = self._start(
            f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address={NODE_IP} --secure-port={PORT}
            --advertise-address={NODE_IP} --cert-dir={self._folder} --service-cluster-ip-range=198.51.100.0/24
            --authorization-mode=RBAC --token-auth-file={tokens} --service-account-issuer=tests
            --service-account-key-file={key} --service-account-signing-key-file={key}"""
        )

        def is_ready():
            assert server.poll() is None, (self._folder / "log").read_text()[-4000:]
            return self.attempt("get", "--raw=/readyz").returncode == 0

        wait_for(is_ready, "the API server", 120)

    def attempt(self, *arguments, stdin=None):
        return subprocess.run(self._kubectl(arguments), input=stdin, capture_output=True, text=True, check=False)

    def kubectl(self, *arguments, stdin=None):
        return output_of(*self._kubectl(arguments), stdin=stdin)

    def announce(self, pod):
        """Records the pod as running and ready, as its controller and its kubelet would."""
        metadata = {"name": pod.name, "namespace": pod.namespace, "labels": pod.labels}
        self.kubectl(
            "create",
            "-f-",
            stdin=json.dumps(
                {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod.spec | {"nodeName": "node"}}
            ),
        )
        status = {"phase": "Running", "podIP": pod.ip, "conditions": [{"type": "Ready", "status": "True"}]}
        patch = json.dumps({"status": status})
        self.kubectl("-n", pod.namespace, "patch", "pod", pod.name, "--subresource=status", "--patch", patch)

    def admit(self, pod, account):
        """Gives the pod what a program needs to call the API from within a cluster."""
        folder = pod.folder / "account"
        folder.mkdir()
        (folder / "token").write_text(self.kubectl("-n", pod.namespace, "create", "token", account).strip())
        (folder / "ca.crt").write_text(self._certificate.read_text())
        (folder / "namespace").write_text(pod.namespace)
        pod.mounts["/var/run/secrets/kubernetes.io/serviceaccount"] = folder
        pod.variables |= {"KUBERNETES_SERVICE_HOST": NODE_IP, "KUBERNETES_SERVICE_PORT": str(PORT)}

    def _kubectl(self, arguments):
        return ["kubectl", f"--kubeconfig={self.config}", f"--cache-dir={self._folder}/cache", *arguments]

    def _start(self, command):
        with (self._folder / "log").open("a") as log:
            process = self.enter_context(subprocess.Popen(command.split(), stdout=log, stderr=log))
        self.callback(process.kill)
        return process
