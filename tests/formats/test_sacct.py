"""Slurm's jobs, in the formats that sacct(1) and its source give."""

from dataclasses import replace

import pytest

from gpu_spawner.core.model.gpus import GpuModel
from gpu_spawner.core.scheduling.replay import Run
from gpu_spawner.formats.sacct import COMMAND
from tests.formats.test_run_list import read, refusal

AT = 1772443800
JOB = {
    "JobID": "7",
    "JobName": "fit",
    "User": "ada",
    "Account": "vision",
    "Submit": "2026-03-02T09:30:00",
    "Start": "2026-03-02T10:00:00",
    "Elapsed": "1-02:00:00",
    "Timelimit": "Partition_Limit",
    "State": "CANCELLED by 1000",
    "AllocTRES": "billing=8,cpu=8,gres/gpu:a100=2,gres/gpu=2,mem=62.50G,node=1",
}
RUN = Run("fit", AT, 93_600, 2, "ada", "vision", (), 8000, 64_000 << 20)


def export(*changes, end=""):
    jobs = [{k: v for k, v in (JOB | one).items() if v is not None} for one in changes or [{}]]
    return "".join(f"{'|'.join(row)}{end}\n" for row in (jobs[0], *(job.values() for job in jobs)))


@pytest.mark.parametrize("end", ["", "|"], ids=["-P", "-p"])
def test_a_job_counts_once_whatever_its_steps(end):
    steps = ({"JobID": f"7.{step}", "User": ""} for step in ("batch", "extern", "0", "0+1"))
    assert read(export({}, *steps, end=end)) == ([RUN], [])


@pytest.mark.parametrize(
    ("cells", "fields"),
    [
        ({"JobName": '"a|b, c'}, {"name": '"a|b, c'}),
        ({"JobName": "name"}, {"name": "name"}),
        ({"JobName": None, "JobID": "7_12"}, {"name": "7_12"}),
        ({"JobID": None}, {}),
        ({"AllocTRES": JOB["AllocTRES"] + ",energy=18446744073709551614"}, {}),
        ({"Timelimit": "UNLIMITED"}, {}),
        ({"Submit": str(AT)}, {}),
        ({"Eligible": "2026-03-02T09:31:00"}, {"submitted": AT + 60}),
        ({"Eligible": "Unknown"}, {}),
        ({"Elapsed": "01:30"}, {"duration": 90}),
        ({"Elapsed": "00:00:00"}, {"duration": 0}),
        ({"Elapsed": None, "ElapsedRaw": "45"}, {"duration": 45}),
        ({"Elapsed": None, "End": "2026-03-03T12:00:00"}, {}),
        ({"AllocTRES": None, "ReqTRES": "cpu=8,gres/gpu=2,mem=64000M"}, {}),
        ({"AllocTRES": "cpu=8,gres/gpu:a=1,gres/gpu:b=1,gres/gpumem=80G,mem=64000"}, {}),
        ({"AllocTRES": "cpu=8,gres/gpu=2,mem=64000M,node=2"}, {"pods": 2}),
    ],
)
def test_a_job_as_a_run(cells, fields):
    assert read(export(cells)) == ([replace(RUN, **fields)], [])


def test_jobs_that_held_no_gpu_are_left_out_and_counted():
    never = {"Elapsed": "00:00:00", "AllocTRES": ""}
    runs, notes = read(
        export(
            never | {"JobID": "1_[3-9%2]", "Start": "Unknown", "State": "PENDING"},
            never | {"JobID": "2", "Start": "None"},
            never | {"JobID": "3"},
            {"JobID": "4", "AllocTRES": "cpu=1,gres/gpuutil=0,mem=1G,node=1"},
            {"State": "RUNNING"},
        )
    )
    assert runs == [RUN]
    assert notes == [
        "3 jobs left out, having never started.",
        "1 job left out, having no gres/gpu.",
        "1 job still running, and so counted for too short a time.",
    ]


def test_an_export_with_no_gpus_says_what_slurm_must_record():
    assert "AccountingStorageTRES" in read(export({"AllocTRES": "cpu=1"}))[1][-1]


def test_a_job_in_two_exports_counts_once_and_a_requeued_one_for_each_attempt():
    first = export({"State": "RUNNING", "Elapsed": "01:00:00"})
    runs, notes = read(first + export({}, {"Submit": "2026-03-04T09:30:00"}))
    assert (runs, notes) == ([RUN, replace(RUN, submitted=AT + 2 * 86400)], [])


@pytest.mark.parametrize(
    ("kind", "meant"),
    [
        ("a100", ("NVIDIA-A100-PCIE-40GB", "NVIDIA-A100-SXM4-80GB")),
        ("nvidia_a100_80gb", ("NVIDIA-A100-SXM4-80GB",)),
        ("a10", ("NVIDIA-A10",)),
        ("1g.5gb", ("NVIDIA-A100-PCIE-40GB-MIG-1g.5gb",)),
        ("rtx6000", ("Quadro-RTX-6000",)),
        ("volta", ()),
    ],
)
def test_a_type_that_was_asked_for_means_the_models_that_are_named_like_it(kind, meant):
    whole = ("NVIDIA-A100-PCIE-40GB", "NVIDIA-A100-SXM4-80GB", "NVIDIA-A10", "Quadro-RTX-6000")
    models = [GpuModel(name=name) for name in whole]
    models.append(GpuModel(name="NVIDIA-A100-PCIE-40GB-MIG-1g.5gb", slice="1g.5gb"))
    (run,), (note,) = read(export({"ReqTRES": f"gres/gpu:{kind}=2,gres/gpu=2"}), models=models)
    assert run.models == meant
    assert f'"{kind}" was taken for {meant[0] if meant else "any model"}' in note


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (export({"AllocTRES": None}), "Slurm's output has no column AllocTRES"),
        (export({"Submit": "Ystday 20:13"}), 'row 2, column submit: "Ystday 20:13"'),
        (export({"Elapsed": "INVALID"}), "row 2, column elapsed"),
        (export({"AllocTRES": "billing=8+"}), "row 2, column alloctres"),
        (export() + "8|fit|ada", "row 3: it has 3 cells, and the header has 10"),
        (export().replace("|", "   "), "export Slurm's jobs with"),
        (export().partition("\n")[2], "export Slurm's jobs with"),
    ],
    ids=["a column", "a time", "a length", "cut short", "a short row", "no -P", "--noheader"],
)
def test_an_export_that_cannot_be_read_gets_the_command(text, words):
    assert words in refusal(text)
    assert refusal(text).endswith(COMMAND)
