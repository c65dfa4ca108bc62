import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gpu_spawner.formats.kind import FormatError
from gpu_spawner.formats.profile import (
    MAX_BYTES,
    StoredProfile,
    data_key,
    object_name,
    parse_whole,
    read_profile,
    with_values,
)

SUBDOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?")
NAMES = st.text(st.characters(exclude_categories=["C"]), min_size=1, max_size=300)


@pytest.mark.parametrize(
    ("user", "escaped"),
    [
        ("user1", "user1"),
        ("Alice", "-41lice"),
        ("alice@example.com", "alice-40example-2ecom"),
        ("mary-jane", "mary-2djane"),
        ("kube:admin", "kube-3aadmin"),
        ("josé", "jos-c3-a9"),
        ("李", "-e6-9d-8e"),
        ("a" * 64, "a" * 64),
    ],
)
def test_names_are_those_that_open_data_hub_gave(user, escaped):
    assert object_name(user) == f"jupyterhub-singleuser-profile-{escaped}"


@given(NAMES, NAMES)
def test_names_are_valid_and_distinct(start, ending):
    names = [object_name(user) for user in (start, start + ending, start.upper() + ending * 2)]
    assert len(set(names)) == 3
    assert all(SUBDOMAIN.fullmatch(name) and len(f"{name}-envs") <= 253 for name in names)
    assert len({data_key(""), data_key(start), data_key(start + ending)}) == 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", StoredProfile()),
        ("gpu: '1'", StoredProfile(gpu=1)),
        ("gpu: 2\r\nlast_selected_size: ' Small '\r\n", StoredProfile(gpu=2, size="Small")),
        ("gpu: '0'\nlast_selected_image: ''", StoredProfile(gpu=0)),
        ("gpu: null\nlast_selected_size:", StoredProfile()),
        ("last_selected_image: minimal:3.10", StoredProfile(image="minimal:3.10")),
        ("last_selected_size: 1.10", StoredProfile(size="1.10")),
        ("gpu_model: T4", StoredProfile(gpu_models=("T4",))),
        ("gpu_model: [T4, L4]", StoredProfile(gpu_models=("T4", "L4"))),
        ("gpu_model: T4\ngpu_models: [T4, L4]", StoredProfile(gpu_models=("T4", "L4"))),
        ("gpu_model: A100\ngpu_models: [T4, L4]", StoredProfile(gpu_models=("A100",))),
        ("gpu_model: ''\ngpu_models: [T4, L4]", StoredProfile()),
        ("gpu_memory: '40'\ngpu_duration: 60", StoredProfile(gpu_memory=40, duration=60)),
        ("gpu: 1\ngpu_memory:\ngpu_models: 7\nduration: 60", StoredProfile(gpu=1)),
        ("gpu: 1\ngpu_memory: {a: b}", StoredProfile(gpu=1, unread=("gpu_memory",))),
        ("gpu_duration: 2h", StoredProfile(duration=7200)),
        ("gpu_duration: 1:30", StoredProfile(unread=("gpu_duration",))),
        ("env: {A: 010, B: yes, EMPTY: ''}", StoredProfile(env={"A": "010", "B": "yes"})),
        ("env: [{name: A, type: text, value: x}]", StoredProfile(env={"A": "x"})),
        ("resources: {limits: {cpu: 64}}\nvolumes: [{hostPath: /}]", StoredProfile()),
    ],
)
def test_only_known_keys_are_read(text, expected):
    assert read_profile(text) == expected


@pytest.mark.parametrize("text", ["gpu: [", "- 1", "words", "gpu: -1", "gpu: 1.5", "gpu: {a: 1}"])
def test_a_corrupt_profile_is_an_error(text):
    with pytest.raises(FormatError):
        read_profile(text)


def test_saving_keeps_every_other_value_as_written():
    saved = with_values("gpu: '1'\nmode: 0755\nwhen: 2021-03-01\nnested: {on: 李}\n", {"gpu": 2})
    assert yaml.load(saved, yaml.BaseLoader) == {
        "gpu": "2",
        "mode": "0755",
        "when": "2021-03-01",
        "nested": {"on": "李"},
    }


@pytest.mark.parametrize(
    ("models", "stored"), [(("T4", "L4"), ["T4", "L4"]), (("T4",), "T4"), ((), "")]
)
def test_models_are_saved_under_one_key_and_replace_those_under_the_old_one(models, stored):
    saved = with_values("gpu: 1\ngpu_model: T4\ngpu_models: [T4, A100]", {"gpu_model": models})
    assert yaml.safe_load(saved) == {"gpu": 1, "gpu_model": stored}
    assert read_profile(saved).gpu_models == models


def test_models_under_the_old_key_outlast_the_saving_of_another_choice():
    saved = with_values("gpu_model: T4\ngpu_models: [T4, A100]", {"gpu": 2})
    assert read_profile(saved) == StoredProfile(gpu=2, gpu_models=("T4", "A100"))


def test_a_whole_number_is_a_number_or_its_digits():
    assert [parse_whole(value) for value in (40, 40.0, " 40 ", 0)] == [40, 40, 40, 0]
    others = (True, -1, 1.5, "40Gi", "٤", [4], None, 2**31, 10**400, float("nan"))
    assert set(map(parse_whole, others)) == {None}


def test_a_profile_over_the_limit_is_neither_read_nor_written():
    with pytest.raises(FormatError, match=r"900,004 bytes.*may take 65,536.*-envs"):
        read_profile("a: [" + "1," * 450_000)
    full = "a: " + "x" * (MAX_BYTES - 3)
    assert read_profile(full) == StoredProfile()
    with pytest.raises(FormatError, match="may take 65,536"):
        with_values(full, {"gpu": 1})


@pytest.mark.parametrize(
    "text",
    [
        "a: [" + "1," * 20_000 + "]",
        "a: [" + "{}," * 15_000 + "]",
        f"a: &a [{'1,' * 900}]\nb: &b [{'*a,' * 30}]\nenv: [{'{name: *b},' * 30}]",
    ],
    ids=["scalars", "maps", "aliases"],
)
def test_a_dense_profile_is_read_and_saved(text):
    assert read_profile(with_values(text, {"gpu": 1})) == StoredProfile(gpu=1)
