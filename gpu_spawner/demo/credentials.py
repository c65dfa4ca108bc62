"""The keys, tokens and kubeconfigs of a local control plane."""

import base64
from pathlib import Path

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec


def write_private(path: Path, text: str) -> Path:
    """Write a file that only its owner can read."""
    path.touch(mode=0o600)
    path.write_text(text)
    return path


def write_signing_key(path: Path) -> Path:
    """Write a new key for signing service account tokens."""
    pem = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    return write_private(path, pem.decode())


def write_token_file(path: Path, admin_token: str) -> Path:
    """Write the API server's list of static tokens, with one cluster admin in it."""
    return write_private(path, f"{admin_token},admin,admin,system:masters\n")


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
