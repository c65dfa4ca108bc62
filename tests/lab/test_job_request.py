"""From the words after `gpu run` to the body that the hub gets."""

import json
import os
import shlex
import subprocess

import pytest
from gpu_spawner_lab.command import parse
from gpu_spawner_lab.hub import Failure
from gpu_spawner_lab.job_request import SERVER_PID, body_of, exported, typed
from papermill.cli import _resolve_type

from gpu_spawner.hub.jobs import request

TOKEN = "0123456789abcdef"


@pytest.fixture
def body(tmp_path, monkeypatch):
    """It is run in ~/work, where the only programs are those that are named here."""
    programs = dict.fromkeys(["python", "bash", "sh", "mkdir", "torchrun"], "#!")
    tagged = {"cells": [{"metadata": {"tags": ["parameters"]}}]}
    files = {
        **{f"../bin/{name}": text for name, text in programs.items()},
        **dict.fromkeys(["train.py", "my run.py", "go.sh", "data", "fit.R"], ""),
        **dict.fromkeys(["tool", "own.py"], "#!"),
        **dict.fromkeys(["a.ipynb", "sub/a.ipynb"], json.dumps(tagged)),
        "plain.ipynb": json.dumps({"cells": [{"metadata": {}}]}),
        "broken.ipynb": "<<<<<<< HEAD",
    }
    (work := tmp_path / "work").mkdir()
    for name, text in files.items():
        (work / name).parent.mkdir(exist_ok=True)
        (work / name).write_text(text)
        (work / name).chmod(0o755 if text == "#!" else 0o644)
    monkeypatch.chdir(work)
    monkeypatch.setenv("HOME", str(tmp_path))
    environ = {"PATH": str(tmp_path / "bin"), "JUPYTERHUB_API_TOKEN": TOKEN, "SEED": "1"}
    return lambda line: body_of(parse(["run", *shlex.split(line)]), environ)


def test_each_option_reaches_the_hub_under_its_own_name(body):
    sent = body(
        "--gpus 2 --model T4 --model L4 --gpu-memory 40GB --time 6h --team vision --profile big "
        "--option image=torch --name sweep --array 1-3%2 --spare --requeue --after 4-5 --after 9 "
        "--clean-env -e A=b=c -e SEED -- python train.py"
    )
    assert request.parse(json.dumps(sent).encode()) == request.JobRequest(
        name="sweep",
        task={"command": ("python", "train.py"), "notebook": "", "parameters": {}}
        | {"cwd": "work", "env": {"A": "b=c", "SEED": "1"}},
        options={"gpu": 2, "gpu_model": ["T4", "L4"], "gpu_memory": 40, "duration": "6h"}
        | {"team": "vision", "profile": "big", "image": "torch"},
        indexes=[1, 2, 3],
        at_once=2,
        spare=True,
        requeue=True,
        after=(4, 5, 9),
    )


def test_only_what_was_asked_for_is_sent(body):
    assert body("train.py").keys() == {"command", "cwd", "env"}
    assert body("--gpus 0 train.py")["gpu"] == 0


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("python train.py --gpus 8 -o out", None),
        ("python train.py -- -x", None),
        ("mkdir -p a -b", None),
        ("python -m trainer missing.py", None),
        ("python data missing.py", None),
        ("sh -ec 'python missing.py'", None),
        ("torchrun --nproc-per-node 2 train.py", None),
        ("-- python train.py -- -p a b", "python train.py -- -p a b"),
        ("train.py --lr 1", "python train.py --lr 1"),
        ("'my run.py'", "python 'my run.py'"),
        ("./go.sh", "bash ./go.sh"),
        ("own.py", "./own.py"),
        ("tool", "./tool"),
        ("--after 1 python made-later.py", "python made-later.py"),
        ("--profile r fit.R", "Rscript fit.R"),
        ("--profile other /opt/other/tool", "/opt/other/tool"),
    ],
)
def test_a_command_is_sent_as_it_is_but_for_a_scripts_interpreter(body, line, command):
    assert body(line)["command"] == shlex.split(command or line)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("pyhton train.py", "no program pyhton"),
        ("./missing", "no program .*work/missing"),
        ("fit.R", "no program Rscript"),
        ("./data", "not executable"),
        ("./sub", "not executable"),
        ("trian.py", "no script .*work/trian.py"),
        ("python -u trian.py", "no script"),
        ("torchrun --nproc-per-node 2 trian.py", "no script"),
        ("--profile other python trian.py", "no script"),
        ("'python train.py'", "sh -c 'python train.py'"),
        ("A=1 python train.py", "sh -c 'A=1 python train.py'"),
        ("x" * 300 + ".ipynb", "no notebook"),
        ("broken.ipynb", "not a notebook"),
        ("-p a 1 train.py", "for a notebook"),
        ("a.ipynb -p a nan", "-r a nan"),
        ("-e UNSET train.py", "not set"),
        (f"-e AUTH='token {TOKEN}' train.py", "your server's token"),
        ("-e JUPYTERHUB_API_TOKEN train.py", "your server's token"),
        ("train.py \udcff", "not UTF-8"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_what_could_not_start_is_refused(body, line, error):
    with pytest.raises(Failure, match=error):
        body(line)


@pytest.mark.parametrize(
    "line",
    [
        "a.ipynb -p lr -1e-3 -r run 007 --gpus 2",
        "-p lr -1e-3 --gpus 2 a.ipynb --text-parameter run 007",
        "--gpus 2 -- a.ipynb --parameter lr -1e-3 -r run 007",
    ],
)
def test_a_notebooks_options_may_be_on_either_side_of_it(body, line, capsys):
    sent = body(line)
    assert (sent["notebook"], sent["gpu"]) == ("a.ipynb", 2)
    assert sent["parameters"] == {"lr": -0.001, "run": "007"}
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["1", "-2", "007", "1_000", "0.1", "1e-3", "1.", "True", "true", "None", "", "[1]", "a"]
)
def test_values_have_the_types_that_papermill_gives_them(text):
    assert repr(typed("name", text)) == repr(_resolve_type(text))


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("plain.ipynb -p a 1", 'no cell with the tag "parameters"'),
        ("sub/a.ipynb", "will run in the present folder"),
        ("--after 1 later.ipynb", "no notebook"),
    ],
)
def test_what_may_be_a_mistake_gets_a_warning(body, line, warning, capsys):
    assert body(line)["notebook"]
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "passed"),
    [
        *[(name, True) for name in ("PATH", "CONDA_PREFIX", "VIRTUAL_ENV", "LD_LIBRARY_PATH")],
        *[(name, True) for name in ("HF_TOKEN", "MASTER_PORT", "CUDA_HOME", "JUPYTER_PATH")],
        *[(name, False) for name in ("JUPYTERHUB_USER", "JPY_PARENT_PID", "JUPYTER_IMAGE_SPEC")],
        *[(f"{maker}_VISIBLE_DEVICES", False) for maker in ("NVIDIA", "CUDA", "ROCR", "HIP")],
        *[(name, False) for name in ("MEM_LIMIT", "CPU_GUARANTEE", "HOSTNAME", "HOME", "POD_IP")],
        *[(name, False) for name in ("MY_DB_PORT", "MY_DB_PORT_80_TCP_ADDR", "KUBERNETES_PORT")],
        *[(name, False) for name in ("MY_DB_SERVICE_PORT_HTTP", "GPU_JOB_INDEX", SERVER_PID)],
        *[(name, False) for name in ("TERM", "TMUX_PANE", "SSH_AUTH_SOCK", "PWD", "FORCE_COLOR")],
    ],
)
def test_variables_are_passed_on_unless_they_describe_the_server(name, passed):
    environ = {"MY_DB_SERVICE_HOST": "10.0.0.1", name: "1"}
    assert exported(environ, other_image=False) == ({name: "1"} if passed else {})


@pytest.mark.parametrize(
    ("name", "value"),
    [("URL", f"?token={TOKEN}&a"), ("MPLBACKEND", "module://backend_inline"), ("OLD", "\udce9")],
    ids=ascii,
)
def test_some_values_are_not_passed_on(name, value):
    assert exported({"JUPYTERHUB_API_TOKEN": TOKEN, name: value}, other_image=False) == {}


@pytest.mark.skipif(not os.access("/proc/self/environ", os.R_OK), reason="servers run on Linux")
def test_another_image_gets_only_what_the_user_has_changed():
    image = {"PATH": "/opt/conda/bin:/bin", "CUDA_HOME": "/cuda-11", "THREADS": "2"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["/bin/sh", "-c", "echo; read a"], env=image, **pipes) as server:
        server.stdout.readline()
        changed = {"PATH": f"/venv/bin:{image['PATH']}", "THREADS": "4", "SEED": "1"}
        environ = image | changed | {SERVER_PID: str(server.pid)}
        assert exported(environ, other_image=True) == changed | {"PATH": "/venv/bin"}
        assert exported(environ, other_image=False) == image | changed
