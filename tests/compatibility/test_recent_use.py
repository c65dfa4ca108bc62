"""Fair share's sums, as a release stored them, open whole."""

import json
from pathlib import Path

from gpu_spawner.core.quota.owner import OwnerKey, RecentUse, Use
from gpu_spawner.formats.dispatcher_state import RECENT_USE, RECENT_USE_NAME, recent_use_manifest


def test_format_1():
    text = Path(__file__).with_name("use-1.json").read_text()

    record = RECENT_USE.from_json(
        {"metadata": {"name": RECENT_USE_NAME}, "data": {"use.json": text}}
    )

    sums = {
        OwnerKey("vision", "hub", "ada"): Use(7200.25, 2, 1, 1772320000),
        OwnerKey("", "batch"): Use(60),
    }
    assert record == RecentUse(1772323200.5, 7 * 86400, sums)
    assert json.loads(recent_use_manifest("hub", record)["data"]["use.json"]) == json.loads(text)
