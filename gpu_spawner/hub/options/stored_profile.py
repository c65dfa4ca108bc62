"""Reading and writing the ConfigMap that holds a user's choices, keeping keys we do not know."""

import base64
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from logging import Logger

from gpu_spawner.formats import profile
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS, SECRETS
from gpu_spawner.formats.kind import FormatError, Json
from gpu_spawner.formats.profile import StoredProfile, Values
from gpu_spawner.kube import config_map
from gpu_spawner.kube.client import ApiError, Client
from gpu_spawner.threads import in_thread

CORRUPT = "Your saved choices cannot be read, so the defaults apply. Tell your hub's admin."

_RESERVED = ("JUPYTERHUB_", "JPY_", "NVIDIA_")
_DEFAULTS: Values = {profile.GPU: 0, profile.SIZE: "", profile.IMAGE: ""}


def unread(key: str) -> str:
    unit = profile.UNITS[key]
    return f'The saved choice "{key}" is left out: it must be a whole number of {unit}.'


@dataclass
class ProfileStore:
    client: Client
    namespace: str
    user: str
    server: str
    log: Logger
    corrupt: bool = False

    @property
    def name(self) -> str:
        return profile.object_name(self.user)

    async def load(self) -> StoredProfile:
        """A missing or unreadable profile gives the defaults, so that it never stops a start."""
        try:
            found = await self.client.get(CONFIG_MAPS, self.namespace, self.name)
        except ApiError as error:
            self.log.warning("Stored profile %s cannot be read: %s", self.name, error.advice)
            return StoredProfile()
        try:
            stored = await in_thread(self._read, (found or {}).get("data") or {})
        except FormatError as error:
            self.log.warning(
                "ConfigMap %s/%s: %s Defaults apply, and it is left as it is. Repair or delete it.",
                *(self.namespace, self.name, error),
            )
            self.corrupt = True
            return StoredProfile()
        for key in stored.unread:
            self.log.warning("ConfigMap %s/%s: %s", self.namespace, self.name, unread(key))
        return stored

    def _read(self, data: Json) -> StoredProfile:
        def under(key: str) -> StoredProfile:
            try:
                return profile.read_profile(data.get(key, ""))
            except FormatError as error:
                raise FormatError(f"data.{key}: {error}") from None

        # A named server may have choices of its own, but the environment is always the user's.
        users, key = under(profile.KEY), profile.data_key(self.server)
        return replace(under(key), env=users.env) if key in data else users

    async def save(self, values: Values) -> None:
        meta = {"name": self.name, "namespace": self.namespace, "labels": profile.LABELS}
        try:
            await config_map.write(self.client, {"metadata": meta}, partial(self._with, values))
        except FormatError as error:
            # `load` has logged why a corrupt one cannot be read.
            if not self.corrupt:
                self.log.warning(
                    "ConfigMap %s/%s is left as it is. With the new choices, %s",
                    *(self.namespace, self.name, error),
                )
        except ApiError as error:
            self.log.warning("Stored profile %s was not saved: %s", self.name, error.advice)

    async def _with(self, values: Values, data: Json) -> Json:
        stored, key = await in_thread(self._read, data), profile.data_key(self.server)
        known = stored.choices
        changes = {field: value for field, value in values.items() if known.get(field) != value}
        if key not in data:
            changes = (
                _DEFAULTS | {field: value for field, value in known.items() if value} | changes
            )
        if changes:
            data[key] = await in_thread(profile.with_values, data.get(key, ""), changes)
        return data

    async def environment(
        self, stored: StoredProfile, allowed: list[str], pod_namespace: str
    ) -> list[Json]:
        """The stored variables that the admin allows, from all three of Open Data Hub's layouts."""
        found: dict[str, Json] = {name: {"value": value} for name, value in stored.env.items()}
        if allowed:
            found |= await self._other_layouts(pod_namespace)
        passed = [
            {"name": name, **source}
            for name, source in found.items()
            if not name.startswith(_RESERVED) and any(fnmatchcase(name, one) for one in allowed)
        ]
        if left_out := found.keys() - {variable["name"] for variable in passed}:
            names = ", ".join(sorted(left_out))
            self.log.info("%s: stored_env_allowed does not cover %s", self.name, names)
        return passed

    async def _other_layouts(self, pod_namespace: str) -> dict[str, Json]:
        found: dict[str, Json] = {}
        with suppress(ApiError):
            secret = await self.client.get(SECRETS, self.namespace, self.name) or {}
            try:
                text = base64.b64decode(secret.get("data", {}).get(profile.KEY, "")).decode()
                stored = await in_thread(profile.read_profile, text)
                found |= {name: {"value": value} for name, value in stored.env.items()}
            except (FormatError, UnicodeDecodeError) as error:
                self.log.warning(
                    "Secret %s/%s gives no variables. data.%s: %s",
                    *(self.namespace, self.name, profile.KEY, error),
                )
        name = self.name + profile.ENVS_SUFFIX
        for resource, reference in ((CONFIG_MAPS, "configMapKeyRef"), (SECRETS, "secretKeyRef")):
            with suppress(ApiError):
                source = await self.client.get(resource, pod_namespace, name) or {}
                for key in source.get("data", ()):
                    found[key] = {
                        "valueFrom": {reference: {"name": name, "key": key, "optional": True}}
                    }
        return found
