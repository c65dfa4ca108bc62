"""The running JupyterHub application, reduced to what we need from it."""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from logging import INFO, Formatter, Logger, LogRecord
from typing import Any

from jinja2 import BaseLoader
from jupyterhub import orm
from jupyterhub.app import JupyterHub
from sqlalchemy import event
from tornado.log import app_log
from traitlets.config import Config

from gpu_spawner.core.messages.phrases import escaped
from gpu_spawner.hub.upstream.database import Database

ATTACHED = "gpu_spawner"


def attached_to(handler: Any) -> Any:
    """Return what was given to `HubApp.attach`."""
    return handler.settings[ATTACHED]


class HubApp:
    """A hub whose web application has been built."""

    def __init__(self, app: JupyterHub) -> None:
        self._app = app
        self.log: Logger = app.log
        self.config: Config = app.config
        self.base_url: str = app.base_url
        self.spawner_class: type = app.spawner_class
        self.database = Database(app.db)

    def exit(self, status: int) -> None:
        self._app.exit(status)

    def attach(self, shared: object) -> None:
        """Keep an object where every spawner and every request handler can reach it."""
        self._app.tornado_settings[ATTACHED] = self._settings[ATTACHED] = shared

    def run_in_background(self, work: Coroutine[Any, Any, None]) -> None:
        # asyncio keeps only a weak reference to a task.
        tasks = self._settings.setdefault("gpu_spawner_tasks", set())
        tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(tasks.discard)

    def log_as_no_error(self, refusal: str) -> None:
        """The hub logs each refused start as an error, in a line that ends with the refusal."""

        def demote(record: LogRecord) -> bool:
            if record.levelno > INFO and str(record.msg).endswith(refusal):
                record.levelno, record.levelname = INFO, "INFO"
            return True

        for log in (self.log, app_log):
            log.addFilter(demote)

    def escape_log(self) -> None:
        """Escape the control characters of users' names, whoever logs them.

        Line breaks stay. The hub's formatter indents what follows one, so it cannot forge a record.
        """

        def escape(record: LogRecord) -> bool:
            # A record that cannot be formatted is for the handler to report, and must not raise.
            with suppress(Exception):
                record.msg, record.args = escaped(record.getMessage()), ()
                if record.exc_info:
                    record.exc_text = escaped(Formatter().formatException(record.exc_info))
            return True

        for handler in self.log.handlers:
            handler.addFilter(escape)

    def add_to_service_environment(self, name: str, variables: Mapping[str, str]) -> None:
        """Give a managed service these too. Unlike those in its config, they are not stored."""
        if service := self._app._service_map.get(name):
            service.environment = {**variables, **service.environment}

    def service_has_died(self, name: str) -> bool:
        """Whether a managed service's process has ended, other than by the hub's stopping it."""
        service = self._app._service_map.get(name)
        spawner = service and service.spawner
        # The hub stops polling a service before it stops it, and once it has seen it die.
        return bool(spawner and spawner._poll_callback and service.proc.poll() is not None)

    async def restart_service_if_dead(self, name: str) -> None:
        if self.service_has_died(name):
            await self._app._service_map[name].spawner.poll_and_notify()

    def add_routes(self, routes: Iterable[tuple[Any, ...]]) -> None:
        """Serve these paths under `/hub`. They are matched before the hub's own catch-all 404."""
        app = self._app
        app.tornado_application.add_handlers(
            r".*$", app.add_url_prefix(app.hub_prefix, list(routes))
        )

    def wrap_template_loader(self, wrap: Callable[[BaseLoader], BaseLoader]) -> None:
        """Replace the loader of the hub's templates with one that is built on it."""
        # The hub renders error pages with a second, synchronous environment.
        for name in ("jinja2_env", "jinja2_env_sync"):
            environment = self._settings[name]
            environment.loader = wrap(environment.loader)
            environment.cache.clear()

    def template_variable(self, name: str) -> Any:
        return self._settings["template_vars"].get(name)

    def set_template_variable(self, name: str, value: Any) -> None:
        """The hub calls a callable value with the current user each time it renders a page."""
        self._settings["template_vars"] = {**self._settings["template_vars"], name: value}

    def active_spawners(self) -> dict[tuple[str, str], Any]:
        """The spawners of all starting or running servers, by user name and server name."""
        return {
            (user, server): self._app.users[user_id].spawners[server]
            for user_id, user, server in self.database.active_servers()
        }

    def spawner(self, user_name: str, server_name: str) -> Any:
        """A server's spawner, whether or not it is active. None if there is no such server."""
        record = orm.User.find(self._app.db, user_name)
        known = record and server_name in record.orm_spawners
        return self._app.users[record].spawners[server_name] if known else None

    def users_created(self, names: Collection[str]) -> dict[str, float]:
        """Return when each of these users was created. One who does not exist is left out."""
        rows = self._app.db.query(orm.User.name, orm.User.created).filter(orm.User.name.in_(names))
        return {name: at.replace(tzinfo=UTC).timestamp() if at else 0 for name, at in rows}

    def user_names(self) -> list[str]:
        return [name for (name,) in self._app.db.query(orm.User.name)]

    def on_user_deleted(self, note: Callable[[str], None]) -> None:
        """Call `note` with each deleted user's name. A spawner is told only if it has been used."""
        event.listen(orm.User, "after_delete", lambda _mapper, _connection, user: note(user.name))

    def mark_users_active(self, names: Collection[str]) -> None:
        """Move these users' own `last_activity` to now, and leave their servers' alone."""
        for record in self._app.db.query(orm.User).filter(orm.User.name.in_(names)):
            record.last_activity = datetime.now(UTC).replace(tzinfo=None)
        self._app.db.commit()

    def active_spawners_of(self, user_name: str) -> list[Any]:
        record = orm.User.find(self._app.db, user_name)
        active = [name for name, one in record.orm_spawners.items() if one.server] if record else []
        return [self._app.users[record].spawners[name] for name in active]

    def record_activity(self, times: Mapping[tuple[str, str], float]) -> None:
        """Move `last_activity` forward, by user name and server name, as the hub's route does."""
        db = self._app.db
        for (user_name, server_name), seconds in times.items():
            user = orm.User.find(db, user_name)
            if user and server_name in user.orm_spawners:
                at = datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
                for record in (user, user.orm_spawners[server_name]):
                    if not record.last_activity or record.last_activity < at:
                        record.last_activity = at
        db.commit()

    async def stop_server(self, spawner: Any) -> None:
        """Stop a server by the same steps as the hub's own stop, which needs a request."""
        if spawner.pending:
            return
        spawner._stop_pending = True
        try:
            await self._app.proxy.delete_user(spawner.user, spawner.name)
            await spawner.user.stop(spawner.name)
        except Exception:
            self.log.exception("Could not stop %s", spawner.pod_name)
        finally:
            spawner._stop_pending = False

    @property
    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = self._app.tornado_application.settings
        return settings
