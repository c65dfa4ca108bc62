"""What docs/architecture.md says of the code, against the code."""

import re
from itertools import product

from gpu_spawner.core.model.workload import TRANSITIONS, Phase
from gpu_spawner.hub import server_record
from tests.docs.examples import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text()


def arrows():
    """Each move in the diagram of phases, with its label. A box may stand for "THIS or THAT"."""
    [diagram] = re.findall(r"### Phases\n.*?stateDiagram-v2\n(.*?)```", PAGE, re.DOTALL)
    groups = {box: names for names, box in re.findall(r'state "(.*)" as (\w+)', diagram)}

    def phases(box):
        return [Phase[name] for name in groups.get(box, box).split(" or ")]

    for source, target, label in re.findall(r"(\w+) --> (\w+)(?:: (.*))?", diagram):
        for before, after in product(phases(source), phases(target)):
            if before is not after:
                yield before, after, label


def test_the_diagram_has_exactly_the_dispatchers_moves():
    drawn = {(before, after) for before, after, label in arrows() if not label.startswith("by ")}
    allowed = {(before, after) for before in Phase for after in TRANSITIONS[before] - {before}}
    assert drawn == allowed


def test_every_phase_is_drawn_and_explained():
    assert {phase for before, after, _ in arrows() for phase in (before, after)} == set(Phase)
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", PAGE, re.MULTILINE))
    assert [phase for phase in Phase if f"`{phase.name}`" not in first_cells] == []


def test_the_table_of_a_servers_phases_has_exactly_its_transitions():
    table = PAGE.partition("| Phase of a server")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", table, re.MULTILINE)
    assert {phase: set(re.findall(r"`(\w+)`", after)) for phase, after in rows} == {
        phase.name: {one.name for one in after}
        for phase, after in server_record.TRANSITIONS.items()
    }


def test_the_files_that_it_names_exist():
    paths = [path for folder in ("gpu_spawner", "tests") for path in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:py|js))`", PAGE)
    assert named
    assert [name for name in named if not any(path.match(name) for path in paths)] == []
