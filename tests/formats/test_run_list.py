import io

import pytest

from gpu_spawner.core.scheduling.replay import Run
from gpu_spawner.formats.kind import FormatError
from gpu_spawner.formats.run_list import read_runs

HEADER = "name,submitted,duration,gpus"
CLEAN = """\
name,submitted,duration,gpus,user,team,models,cpu,memory
train,2026-03-02T09:30:00Z,5400,2,zoë,vision,A100|L4,1.5,16Gi
probe,2026-03-02T09:31:00Z,0.5,1,,,,,
"""
AT = 1772443800
RUNS = [
    Run("train", AT, 5400, 2, "zoë", "vision", ("A100", "L4"), 1500, 16 << 30),
    Run("probe", AT + 60, 0.5, 1),
]


def read(text, **cluster):
    stream = io.BytesIO(text.encode() if isinstance(text, str) else text)
    return read_runs("runs.csv", stream, **cluster)


def refusal(text):
    with pytest.raises(FormatError) as raised:
        read(text)
    return str(raised.value)


def with_cell(column, value):
    cells = {"name": "a", "submitted": "0", "duration": "1", "gpus": "1", column: f'"{value}"'}
    return f"{','.join(cells)}\n{','.join(cells.values())}\n"


def each_line(change):
    return "".join(f"{change(line)}\n" for line in CLEAN.splitlines())


SAVED = {
    "clean": CLEAN,
    "byte order mark": f"\ufeff{CLEAN}",
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "a line that names the separator": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "quotes": each_line(lambda line: ",".join(f'"{cell}"' for cell in line.split(","))),
    "spaces": CLEAN.replace(",", " , "),
    "header case": CLEAN.replace(HEADER, "Name, SUBMITTED ,Duration,GPUs"),
    "blank rows": each_line(lambda line: f"\n{line}\n,,,,,,,,"),
    "a title": f"Runs in March,,,\n\n{CLEAN}",
    "empty columns": each_line(lambda line: f",{line},,"),
    "short rows": each_line(lambda line: line.rstrip(",")),
    "columns in another order": each_line(lambda line: ",".join(line.split(",")[::-1])),
    "two lists joined": CLEAN.replace("probe", f"\ufeff{CLEAN.splitlines()[0]}\nprobe"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_list_as_a_spreadsheet_saves_it_reads_like_a_clean_one(text):
    assert read(text) == (RUNS, [])


@pytest.mark.parametrize(
    "cells", [("02/03/2026 09:30", "14/03/2026 09:30"), ("3/2/26 9:30 AM", "3/14/26 9:30 AM")]
)
def test_one_date_settles_the_order_of_day_and_month_for_all(cells):
    runs, _ = read(HEADER + "".join(f"\na,{cell},1,1" for cell in cells))
    assert [run.submitted for run in runs] == [AT, AT + 12 * 86400]


def test_other_columns_are_passed_over_and_named():
    runs, notes = read(f"{HEADER},Cost,JobID\na,0,1,1,9,7")
    assert (runs, notes) == ([Run("a", 0, 1, 1)], ["these columns were passed over: cost, jobid"])


@pytest.mark.parametrize(
    ("names", "known", "joined"),
    [
        (["Vision", "vision", "vision"], (), ["vision"] * 3),
        (["zo\xeb", "zoe\u0308", "ZO\xcb"], (), ["zo\xeb"] * 3),
        (["ml", "\uff4d\uff4c"], (), ["ml"] * 2),
        (["vision", "vision"], {"Vision"}, ["Vision"] * 2),
        (["ML", "ml", "zoe", "zo\xeb"], {"ML", "ml"}, ["ML", "ml", "zoe", "zo\xeb"]),
    ],
)
def test_teams_that_differ_only_in_case_or_form_are_joined_with_a_note(names, known, joined):
    text = f"{HEADER},team" + "".join(f"\na,0,1,1,{name}" for name in names)
    runs, notes = read(text, teams=known)
    assert ([run.team for run in runs], bool(notes)) == (joined, names != joined)


def test_users_are_joined_too():
    runs, (note,) = read(f"{HEADER},user\na,0,1,1,ada\nb,0,1,1,Ada")
    assert [run.user for run in runs] == ["ada", "ada"]
    assert note.endswith('"Ada" as "ada".')


@pytest.mark.parametrize(
    ("column", "value", "expected"),
    [
        ("name", "a, b; c", "a, b; c"),
        ("name", "'=1+1", "=1+1"),
        ("submitted", "12.5", 12.5),
        ("submitted", "2026-03-02 09:30", AT),
        ("submitted", "2026-03-02 09:30:00 UTC", AT),
        ("submitted", "2026-03-02T10:30:00+01:00", AT),
        ("submitted", "2026/03/02 9:30", AT),
        ("submitted", "02.03.2026 09:30:00", AT),
        ("submitted", "2 Mar 2026 9:30 PM", AT + 12 * 3600),
        ("submitted", "2026-03-02 12:30:00 am", AT - 9 * 3600),
        ("submitted", "46083.5", 46083.5),
        ("duration", "5\xa0400,5", 5400.5),
        ("duration", "5,400.5", 5400.5),
        ("duration", "5.400", 5.4),
        ("memory", "17,179,869,184", 16 << 30),
        ("duration", "1h30m", 5400),
        ("duration", "1:30:00", 5400),
        ("duration", "PT1H30M", 5400),
        ("duration", "1-02:00:00", 93_600),
        ("duration", "5.4E+03", 5400),
        ("gpus", "2.0", 2),
        ("gpus", "0", 0),
        ("models", "T4 | L4|T4|", ("T4", "L4")),
        ("cpu", "500m", 500),
        ("memory", "1G", 10**9),
    ],
)
def test_a_value_as_people_write_it(column, value, expected):
    (run,), _ = read(with_cell(column, value))
    assert getattr(run, column) == expected


@pytest.mark.parametrize(
    ("column", "value", "fix"),
    [
        ("name", "", "Fill it in, or delete the row."),
        ("submitted", "02/03/2026 09:30", "a date and time such as 2026-03-02 09:30."),
        ("submitted", "2026/03/02 25:00", "a date and time such as 2026-03-02 09:30."),
        ("submitted", "1772443800000", "Write seconds, or a date from 1970 to 2241."),
        ("duration", "long", "Write seconds, or 1h30m."),
        ("duration", "1:30", "needs a unit. Write seconds, or 1h30m."),
        ("duration", "nan", "Write seconds, or 1h30m."),
        ("duration", "-5", "Write 0 to 2147483647 seconds."),
        ("duration", "5,400", "could mean 5400 or 5.4000. Write which."),
        ("gpus", "0.5", "Write a whole number, such as 2."),
        ("gpus", "1e999", "Write a whole number, such as 2."),
        ("cpu", "many", "Write one such as 2 or 500m."),
        ("memory", "16 GB", "Write one such as 16Gi."),
    ],
)
def test_a_bad_value_is_named_with_its_row_its_column_and_the_fix(column, value, fix):
    message = refusal(f"Runs in March\n\n{with_cell(column, value)}")
    assert message.startswith(f"runs.csv: row 4, column {column}: ")
    assert message.endswith(fix)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,0,1,1", f"it has no header that can be read. Begin it with the row {HEADER}"),
        ("name,submitted,duration", 'row 1: the header has no column "gpus". Add it.'),
        ("name,submitted,duration,gpu", 'no column "gpus". Rename "gpu", or add it.'),
        (f"{HEADER},GPUs", 'row 1: two columns are called "gpus". Remove one.'),
        (f"{HEADER}\na,b,0,1,1", "row 2: it has more cells than the header. Put quotes"),
        (f'{HEADER}\na,0,1,1\n"b,0,1,1\nc,0,1,1', "row 3: not valid CSV"),
        (f"{HEADER}\na,46083.395833,1,1", '"46083.395833" and the rest look like a spreadsheet'),
        (f"{HEADER}\na,2026-03-02,1,1\nb,46083.395833,1,1", '"46083.395833" and the rest look'),
        (f"{HEADER}\na,14/3/2026,1,1\nb,3/14/2026,1,1", "could have its day or its month first"),
        (CLEAN.encode("cp1252"), 'it is not UTF-8 text. Save it as "CSV UTF-8".'),
    ],
)
def test_a_bad_list_says_what_to_do(text, message):
    assert message in refusal(text)


@pytest.mark.parametrize(
    ("column", "text", "value"),
    [
        ("spare", "TRUE", True),
        ("whole_cards", "no", False),
        ("resource", "nvidia.com/mig-1g.5gb", "nvidia.com/mig-1g.5gb"),
        ("gpu_memory", "40Gi", 40960),
        ("pods", "3", 3),
        ("priority", "-5", -5),
        ("time_limit", "2h", 7200),
        ("first_submitted", "2026-03-02T09:30:00Z", AT),
    ],
)
def test_the_rest_of_a_request_is_read(column, text, value):
    assert read(with_cell(column, text)) == ([Run("a", 0, 1, 1, **{column: value})], [])


@pytest.mark.parametrize(
    ("column", "text", "fault"),
    [
        ("priority", "high", "is not a whole number"),
        ("pods", "0", "is not a whole number from 1"),
        ("gpu_memory", "40", "needs a unit"),
        ("spare", "maybe", "is neither true nor false"),
    ],
)
def test_a_lists_own_column_of_such_a_name_is_passed_over(column, text, fault):
    runs, [note] = read(with_cell(column, text))
    assert runs == [Run("a", 0, 1, 1)]
    assert f'passed over, because of row 2, column {column}: "{text}" {fault}' in note


@pytest.mark.parametrize(
    ("kind", "ending", "requeues"),
    [("notebook", "stopped", False), ("wrapper", "finished", True), ("job", "evicted", False)],
)
def test_a_recorded_run_requeues_unless_it_is_a_server_or_did_so_already(kind, ending, requeues):
    header = f"{HEADER},kind,ending,model,started,ended,estimated,busy_seconds,warned"
    [run], notes = read(f"{header}\na,0,1,1,{kind},{ending}\n")
    assert (run.kind, run.requeues, run.extended, notes) == (kind, requeues, True, [])
