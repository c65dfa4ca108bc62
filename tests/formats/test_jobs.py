import base64
import gzip
import json
from secrets import token_hex

import pytest

from gpu_spawner.core.model.job import MOST_JOBS, Exit, Job, JobList, JobPhase, JobTemplate, Reason
from gpu_spawner.formats.jobs import read_list, write_list
from gpu_spawner.formats.kind import FormatError

# Every field, as it is stored.
STORED = {
    "user": "ada",
    "since": 1.0,
    "next_id": 8,
    "templates": {
        "7": {
            "id": 7,
            "uid": "0a1b2c3d",
            "name": "train",
            "server": "",
            "namespace": "hub",
            "submitted": 2.0,
            "notebook": True,
            "gpus": 1,
            "shape": "4e5f6a7b",
            "spare": True,
            "requeue": True,
            "after": [3],
            "at_once": 4,
            "team": "vision",
            "duration": 60,
            "gpu_models": ["T4"],
            "gpu_memory": 16384,
            "priority": 1,
            "user_cap": 2,
            "start_timeout": 300,
            "has_secret": True,
            "digest": "8c9d",
        }
    },
    "jobs": {
        "7": {
            "id": 7,
            "template": 7,
            "index": 0,
            "phase": "unreleased",
            "run": 3,
            "attempt": 2,
            "restarts": 1,
            "leaving": True,
            "leave_by": 9.0,
            "node": "gpu",
            "started": 3.0,
            "ended": 0.0,
            "exit": {"reason": "time-limit", "code": None, "detail": ""},
        }
    },
}


def config_map(text):
    return {"binaryData": {"jobs.json.gz": base64.b64encode(gzip.compress(text)).decode()}}


def test_a_stored_list_opens_whole():
    written = write_list(read_list(config_map(json.dumps(STORED).encode())), "hub", "hub")
    packed = base64.b64decode(written["binaryData"]["jobs.json.gz"])
    assert json.loads(gzip.decompress(packed)) == STORED


def test_the_most_jobs_that_a_user_may_have_fit_a_config_map():
    ids, why = range(MOST_JOBS + 1000), Exit(Reason.EXITED, 1, "It ran out of GPU memory.")
    templates = {
        n: JobTemplate(
            id=n, uid=token_hex(4), name=f"run {n}", submitted=1e9 + n / 7, digest=token_hex(16)
        )
        for n in ids
    }
    jobs = {
        n: Job(n, n, None, JobPhase.FAILED, started=1e9 + n, ended=1e9 + n / 3, exit=why)
        for n in ids
    }
    written = write_list(JobList("ada", 0, len(ids), templates, jobs), "hub", "hub")
    assert len(base64.b64decode(written["binaryData"]["jobs.json.gz"])) < 2**20


@pytest.mark.parametrize(
    "found", [{}, config_map(b"{}"), config_map(b"{"), {"binaryData": {"jobs.json.gz": "YQ=="}}]
)
def test_a_damaged_list_is_an_error_and_not_an_empty_one(found):
    with pytest.raises(FormatError, match=r"binaryData\.jobs\.json\.gz"):
        read_list(found)
