"""The ConfigMap that remembers a user's last choices, in Open Data Hub's format."""

import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256

import escapism
import yaml

from gpu_spawner.core.model.settings import parse_count
from gpu_spawner.formats import yaml_text
from gpu_spawner.formats.kind import MAX_INT, FormatError
from gpu_spawner.formats.times import parse_seconds

KEY = "profile"
LABELS = {"app": "jupyterhub"}
ENVS_SUFFIX = "-envs"

GPU = "gpu"
GPU_MODEL = "gpu_model"
# Only read. Earlier releases stored several models here, and the first of them in `gpu_model`.
_OLD_MODELS = "gpu_models"
GPU_MEMORY = "gpu_memory"
DURATION = "gpu_duration"
SIZE = "last_selected_size"
IMAGE = "last_selected_image"
UNITS = {GPU_MEMORY: "GB, such as 40", DURATION: "seconds, such as 3600, or a length such as 2h"}

# The hub parses a profile for each spawn page, and a ConfigMap may hold a megabyte of dense YAML.
MAX_BYTES = 64 * 1024

_SAFE = string.ascii_lowercase + string.digits
_MAX_NAME = 253 - len(ENVS_SUFFIX)
_NULLS = ("", "~", "null", "Null", "NULL")

Values = dict[str, str | int | tuple[str, ...]]


@dataclass(frozen=True, slots=True)
class StoredProfile:
    gpu: int | None = None
    gpu_models: tuple[str, ...] = ()
    gpu_memory: int = 0  # GiB
    duration: int = 0  # seconds
    size: str = ""
    image: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    unread: tuple[str, ...] = ()  # the keys in `UNITS` that hold something other than a number

    @property
    def choices(self) -> Values:
        """The values as `with_values` takes them, without the unread, which any choice replaces."""
        count: Values = {} if self.gpu is None else {GPU: self.gpu}
        found: Values = count | {
            GPU_MODEL: self.gpu_models,
            GPU_MEMORY: self.gpu_memory,
            DURATION: self.duration,
            SIZE: self.size,
            IMAGE: self.image,
        }
        return {key: value for key, value in found.items() if key not in self.unread}


def object_name(user: str) -> str:
    return _escaped("jupyterhub-singleuser-profile-", user)


def data_key(server: str) -> str:
    """Return the ConfigMap's key for a server. A named one remembers its own choices."""
    return _escaped(f"{KEY}.", server) if server else KEY


def _escaped(prefix: str, name: str) -> str:
    escaped: str = prefix + escapism.escape(name, safe=_SAFE, escape_char="-").lower()
    if len(escaped) <= _MAX_NAME:
        return escaped
    # Escaping never yields "-z", so a shortened name cannot be another user's whole one.
    return f"{escaped[: _MAX_NAME - 34]}-z{sha256(name.encode()).hexdigest()[:32]}"


def read_profile(text: str) -> StoredProfile:
    """Only known keys are read: whatever else is stored never reaches a pod."""
    found = yaml_text.load(_within_limit(text), yaml_text.TextLoader) or {}
    if not isinstance(found, dict):
        raise FormatError("it is not a map of keys to values.")
    gpu = _text(found, GPU)
    count = parse_count(gpu.removesuffix(".0"))
    if gpu and count is None:
        raise FormatError(f'{GPU}: "{gpu}" is not a whole number.')
    # Earlier releases let these keys hold anything, so a bad one does not make a profile corrupt.
    readers = {GPU_MEMORY: parse_whole, DURATION: parse_length}
    numbers = {key: readers[key](found[key]) for key in UNITS if found.get(key, "") not in _NULLS}
    return StoredProfile(
        gpu=count,
        gpu_models=_models(found),
        gpu_memory=numbers.get(GPU_MEMORY) or 0,
        duration=numbers.get(DURATION) or 0,
        size=_text(found, SIZE),
        image=_text(found, IMAGE),
        env=_env(found),
        unread=tuple(key for key, number in numbers.items() if number is None),
    )


def parse_whole(value: object) -> int | None:
    """Return a whole number that Kubernetes could store, from a number or its digits, or None."""
    text = str(value).strip().removesuffix(".0") if isinstance(value, str | int | float) else ""
    digits = text.isascii() and text.isdecimal() and len(text) <= len(str(MAX_INT))
    return int(text) if digits and int(text) <= MAX_INT else None


def parse_length(value: object) -> int | None:
    """Return whole seconds, from their number or from text such as `2h`, or None."""
    try:
        return parse_whole(round(parse_seconds(value), 3))
    except ValueError:
        return None


def _models(found: Mapping[str, object]) -> tuple[str, ...]:
    if isinstance(found.get(GPU_MODEL), list):
        return _names(found[GPU_MODEL])
    first, several = _text(found, GPU_MODEL), _names(found.get(_OLD_MODELS))
    # If the two disagree, a release that knows only `gpu_model` has stored a newer choice.
    return several if several[:1] == (first,) else _names([first])


def _names(value: object) -> tuple[str, ...]:
    listed = value if isinstance(value, list) else ()
    return tuple(name.strip() for name in listed if isinstance(name, str) and name not in _NULLS)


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
    """Return the variables, which are stored either as a map or as a list of names and values."""
    env = found.get("env")
    if isinstance(env, list):
        named = (one for one in env if isinstance(one, dict) and isinstance(one.get("name"), str))
        env = {one["name"]: one.get("value") for one in named}
    pairs = env.items() if isinstance(env, dict) else ()
    return {name: value for name, value in pairs if isinstance(value, str) and value}


def with_values(text: str, values: Values) -> str:
    """Edit the YAML as nodes, so that every other value stays exactly as it was written.

    `text` must be one that `read_profile` accepts. So is the result, or this raises FormatError.
    """
    root = next((node for node in yaml.compose_all(text, yaml.CSafeLoader) if node.value), None)
    written: dict[str, object] = dict(values)
    replaced = set(values)
    if isinstance(models := values.get(GPU_MODEL), tuple):
        written[GPU_MODEL] = list(models) if len(models) > 1 else "".join(models)
        replaced.add(_OLD_MODELS)
    changes = yaml.compose(yaml.safe_dump(written), yaml.CSafeLoader)
    assert changes is not None
    kept = [pair for pair in root.value if pair[0].value not in replaced] if root else []
    changes.value = [*changes.value, *kept]
    return _within_limit(yaml.serialize(changes, Dumper=yaml.CSafeDumper, allow_unicode=True))
