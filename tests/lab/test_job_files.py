"""What the server extension reads of jobs' files, and makes of what a user has typed."""

import json
import os
import time

import pytest
from gpu_spawner_lab import job_use
from gpu_spawner_lab.gpus import Meter, Problem, Reading
from gpu_spawner_lab.job_files import JobFiles, Refused

LOG = "gpu-jobs/7-train.log"


@pytest.fixture
def home(tmp_path):
    (tmp_path / "gpu-jobs/.runs").mkdir(parents=True)
    (tmp_path / "work").mkdir()
    for name in ("train.ipynb", "train.py", "notes.txt"):
        (tmp_path / "work" / name).touch()
    return tmp_path


@pytest.fixture
def files(home):
    """Those of a server whose root folder is not its home."""
    return JobFiles(home / "work", home)


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        (
            "lr = 1.0\n\n# a comment\nseed=12345678901234567890",
            '{"lr": 1.0, "seed": 12345678901234567890}',
        ),
        ("lr = 1e-3  # from the paper", '{"lr": 0.001}'),
        ("a = True\nb = false\nc = None", '{"a": true, "b": false, "c": null}'),
        ("sizes = (1, 'two')", '{"sizes": [1, "two"]}'),
        (
            "a = resnet50\nb = '5'\nc = 007\nd = x=y",
            '{"a": "resnet50", "b": "5", "c": "007", "d": "x=y"}',
        ),
        ("a = NaN\nb = exit()", '{"a": "NaN", "b": "exit()"}'),
    ],
)
def test_a_parameter_keeps_its_type(files, typed, sent):
    assert f'"parameters": {sent}' in files.request("train.ipynb", typed, {})["body"]


def test_a_script_runs_in_its_folder_with_its_arguments_as_data(files, home, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    body = json.loads(files.request("train.py", "-n 'a b' $HOME;", {"gpu": 2})["body"])
    assert body["command"] == ["python3", "./train.py", "-n", "a b", "$HOME;"]
    assert (body["cwd"], body["gpu"]) == ("work", 2)


@pytest.mark.parametrize(
    ("document", "typed", "said"),
    [
        ("train.ipynb", "lr 0.1", "such as: lr = 0.01"),
        ("train.ipynb", "class = 1", "such as: lr = 0.01"),
        ("train.py", "'open", "No closing quotation"),
        ("gone.py", "", "There is no file gone.py"),
        ("../outside.py", "", "There is no file"),
        ("notes.txt", "", "neither a notebook nor a script"),
    ],
)
def test_what_cannot_be_run_is_refused(files, home, document, typed, said):
    (home / "outside.py").touch()
    with pytest.raises(Refused, match=said):
        files.request(document, typed, {})


def test_a_log_is_followed_without_splitting_a_character(files, home):
    assert files.tail(LOG, 0) == {"text": "", "offset": 0, "follows": True}
    (home / LOG).write_bytes("loss é".encode()[:-1])
    assert files.tail(LOG, 0) == {"text": "loss ", "offset": 5, "follows": True}
    (home / LOG).write_bytes("loss é".encode())
    assert files.tail(LOG, 5) == {"text": "é", "offset": 7, "follows": True}
    (home / LOG).write_text("anew")
    assert files.tail(LOG, 7) == {"text": "anew", "offset": 4, "follows": False}


def test_only_the_end_of_a_huge_log_is_read(files, home):
    with (home / LOG).open("wb") as log:
        log.seek(2**30)
        log.write(b"the end")
    found = files.tail(LOG, 0)
    assert found["text"].endswith("the end")
    assert (len(found["text"]), found["follows"]) == (64 * 1024, False)
    with pytest.raises(Refused, match="too large for the editor"):
        files.document(LOG)


@pytest.mark.parametrize(
    "path", ["work/notes.txt", "gpu-jobs/../work/notes.txt", LOG, "gpu-jobs/.runs"]
)
def test_nothing_but_a_jobs_file_is_served(files, home, path):
    (home / LOG).symlink_to(home / "work/notes.txt")
    for read in (lambda: files.tail(path, 0), lambda: files.document(path)):
        with pytest.raises(Refused, match="not a file in ~/gpu-jobs"):
            read()


def test_a_file_outside_the_root_folder_is_opened_as_a_copy(files, home):
    (home / LOG).write_text("first")
    assert JobFiles(home.parent, home).document(LOG) == {"path": f"{home.name}/{LOG}"}
    copy = home / "work" / files.document(LOG)["path"]
    assert copy.read_text() == "first"
    copy.write_text("edited")
    files.document(LOG)
    assert copy.read_text() == "edited"
    os.utime(copy, (0, 0))
    files.document(LOG)
    assert copy.read_text() == "first"


def test_a_jobs_use_is_shown_only_while_it_is_fresh_and_whole(files, home, monkeypatch):
    def measure(id_, *readings):
        meter = Meter(lambda: list(readings))
        meter.look()
        job_use.write(home / f"gpu-jobs/.runs/{id_}.json", meter)

    measure(1, Reading(1, 10, 16), Reading(0.5, 2, 16))
    measure(2, Reading(1), Reading(problem=Problem("unsupported", "")))
    (home / "gpu-jobs/.runs/3.json").write_text("[")
    use = {"busy": 0.75, "memory_used": 12, "memory_total": 32}
    assert files.use([1, 2, 3]) == {1: use, 2: None, 3: None}
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    assert files.use([1]) == {1: None}
