"""Running our start-up code in a hub that has chosen our spawner, and in no other.

JupyterHub has no hook for a spawner to add routes or background work. Importing is not the
moment either: every hub imports every installed spawner, and does so while its application object
is still being constructed, before it has read any config.

The hub calls no method of its spawner class until a user needs a Spawner object. It does read the
class's name, to log "Using Spawner", after loading its config and before building its web
application. `NoticesBeingChosen` takes that as its signal.
"""

from collections.abc import Callable
from typing import Any

from jupyterhub.app import JupyterHub
from traitlets import MetaHasTraits
from traitlets.config import Application

from gpu_spawner.hub.upstream.app import HubApp

_Callback = Callable[[HubApp], None]


class NoticesBeingChosen(MetaHasTraits):
    """A metaclass that calls `set_up_hub` on a class once it is the running hub's spawner class.

    Making a Spawner object reads the class's name too. So if a release stopped logging the name,
    the hub would be set up at its first spawner: late, but before any server starts.
    """

    @property
    def __name__(cls) -> str:
        app = _running_app()
        if app and app.trait_has_value("spawner_class") and app.spawner_class is cls:
            when_hub_is_built(_set_up_chosen_class)
        return super().__name__

    @__name__.setter
    def __name__(cls, name: str) -> None:
        vars(type)["__name__"].__set__(cls, name)


def _set_up_chosen_class(hub: HubApp) -> None:
    # Config that was loaded after we were noticed may have chosen another class.
    if isinstance(hub.spawner_class, NoticesBeingChosen):
        chosen: Any = hub.spawner_class
        chosen.set_up_hub(hub)


def when_hub_is_built(callback: _Callback) -> None:
    """Call this once, after the running hub has built its web application and before it serves.

    It does nothing outside a hub. Only that one application object is changed, never its class.
    """
    if not (app := _running_app()):
        return
    registered = vars(app).setdefault("_gpu_spawner_callbacks", set())
    if callback in registered:
        return
    registered.add(callback)
    if hasattr(app, "tornado_application"):
        callback(HubApp(app))
        return
    build = app.init_tornado_application

    def build_and_call() -> None:
        build()
        callback(HubApp(app))

    app.init_tornado_application = build_and_call


def _running_app() -> JupyterHub | None:
    # instance() would create an application if there were none.
    app = Application.instance() if Application.initialized() else None
    return app if isinstance(app, JupyterHub) else None
