import sys
from contextlib import suppress

import pytest
from apprise import Apprise
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_spawner.hub.server.notifications import check, filled

RELAY = "mailto://smtp.example.org?from=hub@example.org"
AT_OUR_DOMAIN = RELAY + "&to={username}@example.org"
AS_IT_IS = RELAY + "&to={username}"


def recipients(template, name):
    """As Apprise reads the URL. Nothing is sent."""
    (channel,) = Apprise(filled(template, name))
    assert (channel.smtp_host, channel.cc, channel.bcc) == ("smtp.example.org", set(), set())
    return [address for _, address in channel.targets]


@pytest.mark.parametrize(
    ("template", "name", "address"),
    [
        (AT_OUR_DOMAIN, "ada", "ada@example.org"),
        (AT_OUR_DOMAIN, "ada.b-c_d+gpu", "ada.b-c_d+gpu@example.org"),
        (AS_IT_IS, "ada+gpu@lab.example.org", "ada+gpu@lab.example.org"),
        (RELAY + "&to=admin@example.org", "any, name", "admin@example.org"),
    ],
)
def test_a_name_is_filled_in(template, name, address):
    assert recipients(template, name) == [address]


@pytest.mark.parametrize(
    "name", ["a@example.com", "a,b", "a b", "a&bcc=b", "a%2Cb", "o'brien", "..", "a\n", ""]
)
def test_a_name_that_could_reach_somebody_else_is_refused(name):
    with pytest.raises(ValueError, match="could change whom"):
        filled(AT_OUR_DOMAIN, name)


@pytest.mark.parametrize("name", ["o'brien", "zoë", "李雷", "o'brien@example.org"])
def test_a_channel_that_reads_an_unusual_name_whole_is_given_it(name):
    (channel,) = Apprise(filled("json://localhost/notify?:user={username}", name))
    assert channel.payload_extras == {"user": name}


@settings(max_examples=300)
@given(st.text("ab1._+-@,'ë", min_size=1, max_size=6))
def test_a_name_reaches_its_own_address_or_none(name):
    with suppress(ValueError):
        assert recipients(AT_OUR_DOMAIN, name) in ([f"{name}@example.org"], [])


@pytest.mark.parametrize(
    "setting", [None, "", AS_IT_IS, [f" {AT_OUR_DOMAIN}\n", "json://localhost/{username}"], print]
)
def test_good_settings_pass(setting):
    check(setting)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("json://hub:secret@{username}.example.org/", "in its host"),
        ("ntfy://{username}", "in its host"),
        ("json://hub:secret@localhost/{servername}", "the only one is {username}"),
        ("secret@example.org", "not a URL"),
        ("pigeon://hub:secret@localhost", "Apprise cannot use"),
    ],
)
def test_a_bad_url_is_named_by_number_since_it_may_hold_a_password(url, words):
    with pytest.raises(ValueError, match="URL 2") as raised:
        check([AS_IT_IS, url])
    assert words in str(raised.value)
    assert "secret" not in str(raised.value)


def test_apprise_is_needed_only_with_the_setting(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    check([])
    with pytest.raises(ValueError, match="pip install apprise"):
        check(AS_IT_IS)
