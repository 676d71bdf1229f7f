"""A real etcd and kube-apiserver with RBAC enforced, and the manifests of deploy/ applied."""

import json
import secrets
import ssl
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
API_PORT = 6443
PATIENCE_S = 300


def wait_until(condition, what, period_s=0.2):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(period_s)


def _write_to_etcd():
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open("http://127.0.0.1:2379/v3/kv/put", b'{"key": "a2V5"}', timeout=PATIENCE_S):
            return True
    except OSError:
        return False


class ControlPlane:
    def __init__(self, folder):
        self.folder = folder
        self._certificate, self._key = folder / "certificate.pem", folder / "key.pem"
        self._admin_token = secrets.token_hex()
        self.admin = self._write_kubeconfig("admin", self._admin_token)

    @contextmanager
    def running(self):
        self._make_certificate()
        (self.folder / "tokens").write_text(f"{self._admin_token},admin,1,system:masters\n")
        with ExitStack() as servers:
            etcd = ["etcd", f"--data-dir={self.folder}/etcd", "--unsafe-no-fsync"]
            servers.enter_context(self.process("etcd", etcd))
            # The watch cache can replay all since it started, so only this makes version 1 an expired one.
            for _ in range(3):
                wait_until(_write_to_etcd, "etcd")
            api_server = servers.enter_context(self.process("kube-apiserver", self._api_server_command()))
            wait_until(lambda: api_server.poll() is not None or self._ready(), "kube-apiserver")
            assert api_server.poll() is None, self.log("kube-apiserver")[-2000:]
            self.kubectl("apply", "-k", DEPLOY)
            self.kubectl("apply", "-k", DEPLOY / "scheduler")
            self.wait_until_accepted("GET", "/apis/cpuwarden.io/v1/nodecpureports")
            self.wait_until_accepted("GET", "/api/v1/namespaces/default")
            yield self

    @contextmanager
    def process(self, name, command):
        with (self.folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder)
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def kubectl(self, *arguments, stdin=None):
        command = ["kubectl", f"--kubeconfig={self.admin}", f"--cache-dir={self.folder}/kubectl", *arguments]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def call(self, method, path, body=None, token=None):
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = urllib.request.Request(
            f"https://127.0.0.1:{API_PORT}{path}",
            method=method,
            data=None if body is None else json.dumps(body).encode(),
            headers={"Authorization": f"Bearer {token or self._admin_token}", "Content-Type": content_type},
        )
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._tls)
        )
        with opener.open(request, timeout=PATIENCE_S) as response:
            return json.load(response) if response.headers.get_content_subtype() == "json" else None

    def refusal(self, *request, **options):
        """The server's reason, or nothing if it accepts."""
        try:
            self.call(*request, **options)
        except urllib.error.HTTPError as error:
            with error:
                return f"{error.code} {error.read().decode()}"
        return ""

    def wait_until_accepted(self, method, path, body=None, token=None):
        """The server learns of kinds, roles, policies, nodes and classes through caches, a moment late."""
        wait_until(lambda: not self.refusal(method, path, body, token), f"{method} {path} to be accepted")

    def items(self, path):
        return self.call("GET", path)["items"]

    def create_pod(self, manifest):
        return self.call("POST", "/api/v1/namespaces/default/pods", manifest)["metadata"]["uid"]

    def create_report(self, node, report):
        kind = {"apiVersion": "cpuwarden.io/v1", "kind": "NodeCPUReport"}
        body = kind | {"metadata": {"name": node}, "heartbeat": "2020-01-01T00:00:00Z", "report": report}
        self.call("POST", "/apis/cpuwarden.io/v1/nodecpureports", body)

    def agent_token(self, node):
        """The DaemonSet's account, with a token that names the node, as its pod's would."""
        bound = {"boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": node}}
        token = self._token("cpuwarden-agent", bound)
        self.wait_until_accepted("GET", f"/api/v1/nodes/{node}", token=token)
        return token

    def agent_kubeconfig(self, node, port=API_PORT):
        return self._write_kubeconfig(node, self.agent_token(node), port)

    def scheduler_kubeconfig(self):
        return self._write_kubeconfig("scheduler", self._token("cpuwarden-scheduler", {}))

    def extender(self):
        command = [sys.executable, "-m", *self._shipped_command("extender")]
        return self.process("extender", [*command, f"--kubeconfig={self.scheduler_kubeconfig()}"])

    def scheduler(self, *, with_extender=True):
        """With the Deployment's command and configuration, and no lease left by an earlier test."""
        config = yaml.safe_load((DEPLOY / "scheduler" / "scheduler.yaml").read_text())
        config["clientConnection"] = {"kubeconfig": str(self.scheduler_kubeconfig())}
        # A starved test machine must not cost the scheduler its lease.
        config["leaderElection"] |= {"leaseDuration": "120s", "renewDeadline": "100s"}
        if not with_extender:
            del config["extenders"]
        (self.folder / "scheduler.yaml").write_text(json.dumps(config))
        self.call("DELETE", "/apis/coordination.k8s.io/v1/namespaces/cpuwarden/leases")
        overrides = ["--config=scheduler.yaml", "--bind-address=127.0.0.1"]
        return self.process("kube-scheduler", [*self._shipped_command("kube-scheduler"), *overrides])

    def clear(self):
        for pod_namespace in {pod["metadata"]["namespace"] for pod in self.items("/api/v1/pods")}:
            self.call("DELETE", f"/api/v1/namespaces/{pod_namespace}/pods", {"gracePeriodSeconds": 0})
        self.call("DELETE", "/api/v1/nodes")
        self.call("DELETE", "/apis/cpuwarden.io/v1/nodecpureports")

    def _shipped_command(self, name):
        deployment = yaml.safe_load((DEPLOY / "scheduler" / "deployment.yaml").read_text())
        containers = deployment["spec"]["template"]["spec"]["containers"]
        return next(container["command"] for container in containers if container["name"] == name)

    def _token(self, account, spec):
        path = f"/api/v1/namespaces/cpuwarden/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": spec})["status"]["token"]

    def _write_kubeconfig(self, name, token, port=API_PORT):
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(self._certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
        }
        # A process that was just started may still be reading the last one.
        path = self.folder / f"{name}-{secrets.token_hex(4)}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def _make_certificate(self):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", self._key]
        subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        command = ["openssl", "req", "-x509", *key, *subject, "-out", self._certificate]
        subprocess.run(command, check=True, capture_output=True)
        self._tls = ssl.create_default_context(cafile=self._certificate)

    def _api_server_command(self):
        return [
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--secure-port={API_PORT}",
            # It must advertise something other than loopback, though nothing is sent there.
            "--advertise-address=192.0.2.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--tls-cert-file={self._certificate}",
            f"--tls-private-key-file={self._key}",
            f"--service-account-key-file={self._certificate}",
            f"--service-account-signing-key-file={self._key}",
            "--service-account-issuer=https://test.invalid",
            "--token-auth-file=tokens",
            "--authorization-mode=RBAC",
            "--allow-privileged=true",
            # These two wait for a controller manager.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        ]

    def _ready(self):
        try:
            self.call("GET", "/readyz")
        except OSError:
            return False
        return True
