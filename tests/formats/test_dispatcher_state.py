import base64
import gzip
import random

import pytest

from gpu_spawner.core.messages.places import Place
from gpu_spawner.formats import dispatcher_state


def test_a_line_too_long_for_a_config_map_keeps_its_front():
    noise = random.Random(0)
    places = {f"hub/{n}": Place("", "invalid", noise.randbytes(500).hex(), "") for n in range(3000)}

    manifest = dispatcher_state.line_manifest("hub", "leader", places)

    assert len(base64.b64decode(manifest["binaryData"]["places.json.gz"])) < 2**20
    read = dispatcher_state.LINES.from_json(manifest).places
    assert len(read) > 1000
    assert list(read.items()) == list(places.items())[: len(read)]


def test_a_line_is_neither_written_nor_read_past_a_size():
    bloated = base64.b64encode(gzip.compress(b"{" + b" " * 40_000_000 + b"}", 1)).decode()
    assert dispatcher_state.PublishedLine("hub", "leader", bloated).places is None

    places = {f"hub/{n}": Place("", "invalid", "x" * 1_000_000, "") for n in range(40)}
    assert (
        len(
            dispatcher_state.LINES.from_json(
                dispatcher_state.line_manifest("hub", "leader", places)
            ).places
        )
        == 30
    )


@pytest.mark.parametrize("encoded", ["", "not base64", "AAAA", "H4sIAAAAAAACA6s="])
def test_a_damaged_line_reads_as_none(encoded):
    assert dispatcher_state.PublishedLine("hub", "leader", encoded).places is None
