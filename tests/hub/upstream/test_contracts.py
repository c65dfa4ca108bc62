"""What we rely on in KubeSpawner and JupyterHub that neither promises."""

import inspect

import pytest
from jupyterhub.app import JupyterHub
from jupyterhub.handlers.base import BaseHandler
from jupyterhub.user import User
from kubespawner import KubeSpawner


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("_make_create_pod_request", ["pod", "request_timeout"]),
        ("_apply_overrides", ["spawner_override"]),
        ("_get_initialized_profile_list", ["profile_list"]),
        ("_render_options_form", ["profile_list"]),
        ("_options_from_form", ["formdata"]),
        ("_sorted_dict_values", None),
        ("_expand_all", None),
        ("_get_reflector_key", ["kind"]),
        ("_start_watching_pods", ["replace"]),
        ("_start_watching_events", ["replace"]),
    ],
)
def test_kubespawner_still_has(name, parameters):
    method = getattr(KubeSpawner, name)
    assert parameters is None or list(inspect.signature(method).parameters)[1:] == parameters


@pytest.mark.parametrize(
    ("function", "in_order"),
    [
        (KubeSpawner._start, ["load_user_options", "modify_pod_hook", "_make_create_pod_request"]),
        (User.spawn, ["clear_state()", "run_pre_spawn_hook", "spawner.start()", "start_timeout"]),
        (JupyterHub.initialize, ["init_tornado_application()", "init_spawners()"]),
        (BaseHandler.concurrent_spawn_limit.fget, ["self.settings"]),
        (BaseHandler.active_server_limit.fget, ["self.settings"]),
        (BaseHandler.spawn_single_user, ["spawner._spawn_future", "['failure_count']"]),
        (BaseHandler.stop_single_user, ["spawner._stop_pending = True", "proxy.delete_user"]),
    ],
    ids=lambda value: getattr(value, "__qualname__", ""),
)
def test_upstream_still_does(function, in_order):
    source = inspect.getsource(function)
    places = [source.index(words) for words in in_order]
    assert places == sorted(places)
