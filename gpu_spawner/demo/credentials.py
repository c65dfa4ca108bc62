"""The keys, tokens and kubeconfigs of a local control plane."""

import base64
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpu_spawner.demo.ports import LOOPBACK


def write_private(path: Path, text: str) -> Path:
    """Write a file that only its owner can read."""
    path.touch(mode=0o600)
    path.write_text(text)
    return path


def write_signing_key(path: Path) -> Path:
    """Write a new key for signing service account tokens."""
    return _write_key(path, ec.generate_private_key(ec.SECP256R1()))


def write_loopback_certificate(directory: Path) -> tuple[Path, Path]:
    """Write a new self-signed certificate for a server on loopback, and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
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
    path = directory / "tls.crt"
    path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    return path, _write_key(directory / "tls.key", key)


def _write_key(path: Path, key: ec.EllipticCurvePrivateKey) -> Path:
    pem = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    return write_private(path, pem.decode())


def write_token_file(path: Path, tokens: Mapping[str, str]) -> Path:
    """Write the API server's list of static tokens, by user. Each user is a cluster admin."""
    lines = (f"{token},{user},{user},system:masters\n" for user, token in tokens.items())
    return write_private(path, "".join(lines))


def write_kubeconfig(
    path: Path, *, server: str, authority: Path, token: str, namespace: str
) -> Path:
    cluster = {
        "server": server,
        "certificate-authority-data": base64.b64encode(authority.read_bytes()).decode(),
    }
    context = {"cluster": "local", "user": "local", "namespace": namespace}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "local", "cluster": cluster}],
        "users": [{"name": "local", "user": {"token": token}}],
        "contexts": [{"name": "local", "context": context}],
        "current-context": "local",
    }
    return write_private(path, yaml.safe_dump(kubeconfig))
