import json

import pytest

from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.jobs.request import parse


def read(**fields):
    return parse(json.dumps({"command": ["true"]} | fields).encode())


@pytest.mark.parametrize(
    ("array", "indexes", "at_once"),
    [
        ("1-3", [1, 2, 3], 0),
        (" 0 - 2 , 7 ", [0, 1, 2, 7], 0),
        ("0-25:10", [0, 10, 20], 0),
        ("1-3,2-4 % 2", [1, 2, 3, 4], 2),
        (None, [None], 0),
    ],
)
def test_an_array_is_written_as_for_sbatch(array, indexes, at_once):
    request = read(array=array)
    assert (request.indexes, request.at_once) == (indexes, at_once)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"command": ["python", "-u", "src/train.py", "--lr", "1"]}, "train"),
        ({"command": ["sh", "-c", "python sweep.py $GPU_JOB_INDEX"]}, "sweep"),
        ({"command": ["/usr/bin/make", "all"]}, "make"),
        ({"command": None, "notebook": "work/Fine tune.ipynb"}, "Fine tune"),
        ({"name": " <b>mine</b> "}, "<b>mine</b>"),
    ],
)
def test_a_job_is_named_for_what_it_runs(fields, name):
    assert read(**fields).name == name


def test_other_fields_are_spawn_options():
    request = read(gpu=2, image="torch", team=None, after=["7", 7, 8])
    assert (request.options, request.after) == ({"gpu": 2, "image": "torch"}, (7, 8))


NOTEBOOK = {"command": None, "notebook": "a.ipynb"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"command": "python train.py"}, '"command" must be a list of words'),
        ({"command": ["sleep", 5]}, '"command" must be a list of words'),
        ({"command": [""]}, '"command" must be a list of words'),
        ({"command": []}, 'Give either "command"'),
        ({"notebook": "a.ipynb"}, 'Give either "command"'),
        ({"command": ["a\0b"]}, '"command" has a NUL'),
        ({"command": ["echo", "x" * 200_000]}, "Put the rest in a file"),
        (NOTEBOOK | {"notebook": "train.py"}, '"notebook" must be a path'),
        (NOTEBOOK | {"parameters": {"import os; x": 1}}, "cannot name a variable"),
        (NOTEBOOK | {"parameters": {"lambda": 1}}, "cannot name a variable"),
        ({"parameters": {"lr": 1}}, '"parameters" is for a notebook'),
        ({"name": "two\nlines"}, '"name" must be one line'),
        ({"env": {"GPU_JOB_ID": "1"}}, "cannot set 'GPU_JOB_ID'"),
        ({"spare": "perhaps"}, '"spare" must be true or false'),
        ({"after": 7}, '"after" must be a list of job ids'),
        ({"array": 20}, '"array" must be text such as "1-20"'),
        *(({"array": text}, '"array" must be') for text in ("", "9-1", "1-5%0", "1..5", "1-5:0")),
        ({"array": "1-999999999"}, "more than 10,000 jobs"),
        ({"array": "1-5000," * 10_000 + "1"}, "more than 10,000 jobs"),
    ],
)
def test_a_bad_field_is_named_with_its_fix(fields, words):
    with pytest.raises(Refusal) as refusal:
        read(**fields)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"\xff", b'{"command": ["\\ud800"]}', b'{"a":' + b"[" * 100_000]
)
def test_a_body_that_is_no_object_is_refused(body):
    with pytest.raises(Refusal, match="must be a JSON object"):
        parse(body)
