"""What `upstream.adapter` relies on in a stock KubeSpawner, where no cluster is involved."""

import pytest
from kubespawner import KubeSpawner

PROFILES = [{"display_name": "Small one"}, {"display_name": "Large one"}]


@pytest.fixture
async def spawner(monkeypatch):
    # Nothing is asked of a cluster, so it needs no credentials.
    monkeypatch.setattr("kubespawner.spawner.load_config", lambda **_: None)
    spawner = KubeSpawner(_mock=True, namespace="ours", profile_list=PROFILES)
    yield spawner
    await spawner.api.api_client.close()


async def test_get_initialized_profile_list_fills_in_slugs_and_a_default(spawner):
    small, large = spawner._get_initialized_profile_list(PROFILES)
    assert (small["slug"], large["slug"]) == ("small-one", "large-one")
    assert small["default"]
    assert not large.get("default")


async def test_render_options_form_renders_the_profiles_that_it_is_given(spawner):
    form = spawner._render_options_form(PROFILES[1:])
    assert "Large one" in form
    assert "Small one" not in form


async def test_options_from_form_is_the_default_reader(spawner):
    assert spawner.options_from_form == spawner._options_from_form
    assert spawner._options_from_form({"profile": ["small-one"]}) == {"profile": "small-one"}


async def test_sorted_dict_values_orders_a_dict_and_passes_anything_else(spawner):
    assert spawner._sorted_dict_values({"b": 2, "a": 1}) == [1, 2]
    assert spawner._sorted_dict_values([2, 1]) == [2, 1]
    assert spawner._sorted_dict_values(print) is print


async def test_expand_all_fills_in_templates_at_any_depth(spawner):
    assert spawner._expand_all([{"key": "{pod_name}"}]) == [{"key": spawner.pod_name}]


async def test_apply_overrides_merges_a_dict_and_replaces_anything_else(spawner):
    spawner.node_selector, spawner.tolerations = {"a": "1"}, [{"key": "old"}]
    spawner._apply_overrides({"node_selector": {"b": "2"}, "tolerations": [{"key": "new"}]})
    assert spawner.node_selector == {"a": "1", "b": "2"}
    assert spawner.tolerations == [{"key": "new"}]


async def test_stop_pending_marks_a_server_as_stopping(spawner):
    assert spawner.pending is None
    spawner._stop_pending = True
    assert spawner.pending == "stop"
