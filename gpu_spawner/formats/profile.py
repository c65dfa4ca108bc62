"""Open Data Hub's stored user profiles."""

import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256

import escapism
import yaml

from gpu_spawner.core.model.gpu_setting import parse_count
from gpu_spawner.formats import yaml_text
from gpu_spawner.formats.kind import FormatError

KEY = "profile"
LABELS = {"app": "jupyterhub"}
ENVS_SUFFIX = "-envs"

GPU = "gpu"
GPU_MODEL = "gpu_model"
SIZE = "last_selected_size"
IMAGE = "last_selected_image"

# The hub parses a profile for each spawn page, and a ConfigMap may hold a megabyte of dense YAML.
MAX_BYTES = 64 * 1024

_SAFE = string.ascii_lowercase + string.digits
_MAX_NAME = 253 - len(ENVS_SUFFIX)
_NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(frozen=True, slots=True)
class StoredProfile:
    gpu: int | None = None
    gpu_model: str = ""
    size: str = ""
    image: str = ""
    env: Mapping[str, str] = field(default_factory=dict)


def object_name(user: str) -> str:
    return _escaped("jupyterhub-singleuser-profile-", user)


def data_key(server: str) -> str:
    """A named server remembers its own choices, beside its user's."""
    return _escaped(f"{KEY}.", server) if server else KEY


def _escaped(prefix: str, name: str) -> str:
    escaped: str = prefix + escapism.escape(name, safe=_SAFE, escape_char="-").lower()
    if len(escaped) <= _MAX_NAME:
        return escaped
    # Escaping never yields "-z", so a shortened name cannot be another user's whole one.
    return f"{escaped[: _MAX_NAME - 34]}-z{sha256(name.encode()).hexdigest()[:32]}"


def read_profile(text: str) -> StoredProfile:
    """Only known keys are read: whatever else is stored never reaches a pod."""
    found = yaml_text.load(_within_limit(text), as_text=True) or {}
    if not isinstance(found, dict):
        raise FormatError("it is not a map of keys to values.")
    gpu = _text(found, GPU)
    count = parse_count(gpu.removesuffix(".0"))
    if gpu and count is None:
        raise FormatError(f'{GPU}: "{gpu}" is not a whole number.')
    size = _text(found, SIZE)
    return StoredProfile(count, _text(found, GPU_MODEL), size, _text(found, IMAGE), _env(found))


def _within_limit(text: str) -> str:
    if (size := len(text.encode())) > MAX_BYTES:
        raise FormatError(
            f"it takes {size:,} bytes, and a profile may take {MAX_BYTES:,}. Shorten it, or move "
            f'large variables to a ConfigMap of the same name followed by "{ENVS_SUFFIX}".'
        )
    return text


def _text(found: Mapping[str, object], key: str) -> str:
    value = found.get(key, "")
    if not isinstance(value, str):
        raise FormatError(f"{key}: a single value is expected.")
    return "" if value in _NULLS else value.strip()


def _env(found: Mapping[str, object]) -> dict[str, str]:
    """The first layout is a map, and the second a list of names and values."""
    env = found.get("env")
    if isinstance(env, list):
        named = (one for one in env if isinstance(one, dict) and isinstance(one.get("name"), str))
        env = {one["name"]: one.get("value") for one in named}
    pairs = env.items() if isinstance(env, dict) else ()
    return {name: value for name, value in pairs if isinstance(value, str) and value}


def with_values(text: str, values: Mapping[str, str | int]) -> str:
    """Edit the YAML as nodes, so that every other value stays exactly as it was written.

    `text` must be one that `read_profile` accepts. So is the result, or this raises FormatError.
    """
    root = next((node for node in yaml.compose_all(text, yaml.CSafeLoader) if node.value), None)
    changes = yaml.compose(yaml.safe_dump(dict(values)), yaml.CSafeLoader)
    assert changes is not None
    kept = [pair for pair in root.value if pair[0].value not in values] if root else []
    changes.value = [*changes.value, *kept]
    return _within_limit(yaml.serialize(changes, Dumper=yaml.CSafeDumper, allow_unicode=True))
