"""A real Kubernetes control plane on loopback, with no container engine and no root."""

import base64
import secrets
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpu_spawner.demo import binaries
from gpu_spawner.demo.api import Api
from gpu_spawner.demo.process import LOOPBACK, Component, Process, free_ports, is_listening
from gpu_spawner.formats.kind import Json

#: A second cluster admin, so that admission can tell our own processes from a person.
PRODUCT_USER = "gpu-spawner"

_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
# Cards that are cut into MIG slices on demand need this.
_FEATURE_GATES = "--feature-gates=DRAPartitionableDevices=true"


class ControlPlane(Component):
    """etcd, kube-apiserver, kube-scheduler and kube-controller-manager, for one `with` block.

    State and logs go in `directory`, which should be new or empty. `env` is each program's.
    """

    #: An admin's client, inside the block.
    api: Api

    def __init__(
        self, directory: Path, crds: Iterable[Json] = (), env: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(directory)
        self._env = env or {}
        self.kubeconfig = self.directory / "kubeconfig"
        self._crds = list(crds)
        self._bin = binaries.install()
        self.kubectl = self._bin / "kubectl"
        self._port, self._etcd_port, self._etcd_peer_port = free_ports(3)
        self.url = f"https://{LOOPBACK}:{self._port}"
        self.tokens = {user: secrets.token_hex(16) for user in ("admin", PRODUCT_USER)}
        self._signing_key = self.directory / "service-accounts.key"
        self._processes: dict[str, Process] = {}

    def write_kubeconfig(
        self, path: Path, *, token: str | None = None, namespace: str = "default"
    ) -> Path:
        """Write a kubeconfig for the bearer of `token`, by default the admin."""
        authority = base64.b64encode(self._authority.read_bytes()).decode()
        cluster = {"server": self.url, "certificate-authority-data": authority}
        context = {"cluster": "local", "user": "local", "namespace": namespace}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": {"token": token or self.tokens["admin"]}}],
            "contexts": [{"name": "local", "context": context}],
            "current-context": "local",
        }
        return write_private(path, yaml.safe_dump(kubeconfig))

    def stop_api_server(self) -> None:
        """Begin an outage. Open connections break, as they do in a crash."""
        self._processes.pop("kube-apiserver").kill()

    def start_api_server(self) -> None:
        """End an outage, if there is one. The address, credentials and data are unchanged."""
        if "kube-apiserver" not in self._processes:
            self._run_api_server().wait_until(self.api.is_ready)
            # Left alone, these would back off for up to a minute before they looked again.
            for name in ("kube-scheduler", "kube-controller-manager"):
                self._processes.pop(name).kill()
            self._run_controller("kube-scheduler")
            self._run_controller_manager()

    def api_server_hung(self) -> AbstractContextManager[None]:
        """Pause the API server for a `with` block."""
        return self._processes["kube-apiserver"].paused()

    def check(self) -> None:
        """Raise `DemoError` if a component has ended by itself."""
        for process in self._processes.values():
            process.check()

    def _launch(self) -> None:
        _write_new_key(self._signing_key)
        # The API server would make itself an RSA chain, which costs it more at each connection.
        self._authority, self._tls_key = write_loopback_certificate(self.directory, "apiserver")
        admins = (f"{token},{user},{user},system:masters\n" for user, token in self.tokens.items())
        write_private(self.directory / "tokens.csv", "".join(admins))
        self._run_etcd().wait_until(lambda: is_listening(self._etcd_port))

        api_server = self._run_api_server()
        api_server.wait_until(lambda: is_listening(self._port))
        self.api = self._stack.enter_context(Api(self.write_kubeconfig(self.kubeconfig)))
        api_server.wait_until(self.api.is_ready)

        # A garbage collector that is already running takes up to 30 s to notice a new kind.
        for crd in self._crds:
            self.api.create(_CRDS, crd)
        api_server.wait_until(self._crds_are_established)

        self._run_controller("kube-scheduler")
        # No pod is accepted until its namespace has this account.
        self._run_controller_manager().wait_until(
            lambda: self.api.find("/api/v1/namespaces/default/serviceaccounts/default")
        )
        self.check()

    def _crds_are_established(self) -> bool:
        return all(
            any(
                condition["type"] == "Established" and condition["status"] == "True"
                for condition in crd["status"].get("conditions") or ()
            )
            for crd in self.api.get(_CRDS)["items"]
        )

    def _run_etcd(self) -> Process:
        clients = f"http://{LOOPBACK}:{self._etcd_port}"
        peers = f"http://{LOOPBACK}:{self._etcd_peer_port}"
        return self._run_program(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            # The data is not meant to outlive this run.
            "--unsafe-no-fsync",
        )

    def _run_api_server(self) -> Process:
        return self._run_program(
            "kube-apiserver",
            f"--etcd-servers=http://{LOOPBACK}:{self._etcd_port}",
            f"--bind-address={LOOPBACK}",
            f"--secure-port={self._port}",
            f"--advertise-address={LOOPBACK}",
            # The `kubernetes` Service may not have a loopback endpoint.
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={self._authority}",
            f"--tls-private-key-file={self._tls_key}",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged=true",  # for the init container of Zero to JupyterHub's servers
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={self._signing_key}",
            f"--service-account-signing-key-file={self._signing_key}",
            "--service-cluster-ip-range=10.96.0.0/16",
            _FEATURE_GATES,
        )

    def _run_controller_manager(self) -> Process:
        return self._run_controller(
            "kube-controller-manager",
            # Made-up nodes send no heartbeat, and must not be marked unreachable for it.
            "--controllers=*,-nodelifecycle",
            # A claim that is made just after its volume may be bound only at the next sync.
            "--pvclaimbinder-sync-period=1s",
            f"--service-account-private-key-file={self._signing_key}",
            f"--root-ca-file={self._authority}",
            # It creates this directory, by default under /usr.
            "--flex-volume-plugin-dir=volume-plugins",
        )

    def _run_controller(self, program: str, *flags: str) -> Process:
        return self._run_program(
            program,
            f"--kubeconfig={self.kubeconfig}",
            "--secure-port=0",
            # A leader exits when it cannot renew its Lease, so an outage would end it.
            "--leader-elect=false",
            "--kube-api-qps=1000",
            "--kube-api-burst=2000",
            _FEATURE_GATES,
            *flags,
        )

    def _run_program(self, program: str, *flags: str) -> Process:
        process = self._run(program, [self._bin / program, *flags], f"{program}.log", **self._env)
        self._processes[program] = process
        return process


def write_private(path: Path, text: str) -> Path:
    """Write a file that only its owner can read."""
    path.touch(mode=0o600)
    path.write_text(text)
    return path


def write_loopback_certificate(directory: Path, stem: str = "tls") -> tuple[Path, Path]:
    """Write a new self-signed certificate for a server on loopback, and its key."""
    path, key_path = directory / f"{stem}.crt", directory / f"{stem}.key"
    key, now = _write_new_key(key_path), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, LOOPBACK)])
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address(LOOPBACK))])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(address, critical=False)
        .sign(key, hashes.SHA256())
    )
    path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    return path, key_path


def _write_new_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    write_private(path, pem.decode())
    return key
