"""The Chromium on PATH, driven by Playwright."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import Browser, Page, sync_playwright

from tests.support.hub import HubDriver

_OFFLINE = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# Chromium heeds only one such list, so this replaces Playwright's, and repeats what we need of it.
_FEATURES_OFF = (
    # These draw the browser's own window, which costs more than most of our pages.
    "InitialWebUI",
    "PreloadTopChromeWebUI",
    "SpareRendererForSitePerProcess",
    "WebUIOmniboxAimPopup",
    "WebUIOmniboxPopup",
    "WebUIReloadButton",
    # These look for other machines.
    "AimEnabled",
    "DialMediaRouteProvider",
    "MediaRouter",
    "NetworkTimeServiceQuerying",
    "OptimizationHints",
    "Translate",
    # These get in Playwright's way.
    "AvoidUnnecessaryBeforeUnloadCheckSync",
    "DestroyProfileOnBrowserClose",
    "HttpsUpgrades",
    "PaintHolding",
)


def find_chromium() -> str:
    """Skip the test if there is none. Under CI that would hide a broken set-up, so it fails."""
    if path := shutil.which("chromium") or shutil.which("chromium-browser"):
        return path
    reason = "needs chromium on PATH (on Debian: sudo apt-get install chromium)"
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@contextmanager
def launch() -> Iterator[Browser]:
    path = find_chromium()
    with sync_playwright() as playwright:
        args = [*_OFFLINE, f"--disable-features={','.join(_FEATURES_OFF)}"]
        browser = playwright.chromium.launch(executable_path=path, args=args)
        with closing(browser):
            yield browser


def log_in(page: Page, hub: HubDriver, user: str, to: str = "/hub/home") -> None:
    """Log in through the form and land on `to`. The default starts no server."""
    page.goto(hub.url + to)
    page.fill("#username_input", user)
    page.fill("#password_input", hub.password)
    page.click("#login_submit")
    page.wait_for_url(lambda url: "/hub/login" not in url)


def record_notifications(page: Page) -> list[str]:
    """Allow notifications, and return a list that grows by the text of each one that is raised."""
    raised: list[str] = []
    page.context.grant_permissions(["notifications"])
    # A console message, unlike a call to Python, is delivered even if the page is then left.
    page.context.on(
        "console", lambda said: raised.append(said.text) if said.type == "debug" else None
    )
    page.context.add_init_script("""
        window.Notification = class extends Notification {
            constructor(title, options) {
                super(title, options);
                console.debug(options.body);
            }
        };
    """)
    return raised
