"""The whole demo: a small GPU cluster with a hub and the serving webhook, and its directory."""

import fcntl
import json
import logging
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import NoReturn

from gpu_spawner.demo import process, serving
from gpu_spawner.demo.control_plane import PRODUCT_USER, ControlPlane, write_private
from gpu_spawner.demo.department import Department
from gpu_spawner.demo.errors import BadInputError
from gpu_spawner.demo.hub import Hub
from gpu_spawner.demo.prometheus import Prometheus
from gpu_spawner.demo.stand_ins import gpus, machines, nodes
from gpu_spawner.demo.stand_ins.kubelet import Kubelet
from gpu_spawner.formats import settings
from gpu_spawner.formats.appwrapper import crds
from gpu_spawner.formats.k8s.dra_devices import API

log = logging.getLogger(__name__)

NAMESPACE = "default"
SERVING_NAMESPACE = "models"
NODES = (
    nodes.manifest("cpu", cpu="16", memory="64Gi"),
    nodes.gpu_manifest(
        "gpu-t4", cpu="16", memory="64Gi", gpus=2, product="Tesla-T4", gpu_memory_mib=15360
    ),
    nodes.gpu_manifest(
        "gpu-a100",
        cpu="48",
        memory="340Gi",
        gpus=4,
        product="NVIDIA-A100-SXM4-80GB",
        gpu_memory_mib=81920,
    ),
    # Its GPUs are in a ResourceSlice, and not in its capacity.
    nodes.manifest("gpu-l4", cpu="16", memory="64Gi", taints=[nodes.GPU_TAINT]),
)
POOL = machines.pool_manifest(
    "gpu-l40s", maximum=2, gpus=1, labels=nodes.gpu_labels(1, "NVIDIA-L40S", 46068)
)
# Short enough to watch a machine being given back.
_SETTINGS = {"metadata": {"name": settings.NAME}, "data": {"idleNodeTimeout": "20s"}}

# The demo is the whole cluster, so its dispatcher serves every namespace and not only the hub's.
DISPATCHER_ARGS = ("--namespace=*", "--scale-up")
_HUB_CONFIG = """
gpu_spawner.hub.configure(c, dispatcher_args={dispatcher_args!r})
c.GPUSpawner.prometheus_url = {prometheus_url!r}
c.GPUSpawner.gpu_idle_timeout = {idle_timeout}
c.GPUSpawner.max_jobs_per_user = 2000
"""
# The groups are set on both sides of the user's files. Those can then change them in place, and
# one that assigns `load_groups` replaces only the groups that it names.
_DEPARTMENT_CONFIG = """
c.JupyterHub.load_groups = {groups!r}
# A whole class may start JupyterLab at once, on one machine.
c.Spawner.start_timeout = c.Spawner.http_timeout = 600
{extra}
c.JupyterHub.load_groups = {groups!r} | c.JupyterHub.load_groups
"""
# Unlike traitlets' `load_subconfig`, this lets a file read and change what is set already.
_LOAD = """
from pathlib import Path

__file__ = {path!r}
exec(compile(Path(__file__).read_bytes(), __file__, "exec"))
"""


@dataclass(frozen=True, slots=True)
class Deployment:
    plane: ControlPlane
    hub: Hub
    webhook: serving.Webhook
    prometheus: Prometheus
    models: Path  # InferenceServices to try
    first_window: datetime | None  # when the class's reservation opens, if there is a department

    def supervise(self) -> NoReturn:
        """Block until interrupted, or raise `DemoError` when a part ends by itself.

        Prometheus is left out, so that one can end it and see that nothing depends on it.
        """
        while True:
            self.plane.check()
            self.hub.check()
            self.webhook.process.check()
            time.sleep(1)


@contextmanager
def run(
    directory: Path,
    port: int,
    idle_timeout: int | None = None,
    config_files: Sequence[Path] = (),
    department: Department | None = None,
) -> Iterator[Deployment]:
    """Start everything, and stop it in the opposite order however the block ends."""
    process.require_free(port)
    extra = _config_that_loads(config_files)
    workspace = Workspace(directory)
    with ExitStack() as stack:
        stack.enter_context(workspace.lock())

        kinds = [*crds.manifests(), *machines.CRDS, *serving.CRDS]
        plane = ControlPlane(workspace.state / "cluster", kinds)
        log.info("Starting Kubernetes")
        stack.enter_context(plane)
        stack.enter_context(Kubelet(plane.api, workspace.homes))
        for node in NODES:
            nodes.add(plane.api, node)
        plane.api.create(f"/apis/{API}/deviceclasses", nodes.DEVICE_CLASS)
        plane.api.create(f"/apis/{API}/resourceslices", nodes.slice_manifest("gpu-l4", gpus=2))
        stack.enter_context(machines.MachineController(plane.api))
        plane.api.create(machines.path("machinesets", NAMESPACE), POOL)
        plane.api.create(f"/api/v1/namespaces/{NAMESPACE}/configmaps", _SETTINGS)
        if department:
            department.set_up(plane.api, NAMESPACE)

        models = workspace.state / "models"
        serving.add_examples(plane.api, SERVING_NAMESPACE, models)

        # The dispatcher is exempt from the gate, so it must not share the user's identity.
        ours = plane.write_kubeconfig(
            plane.directory / "product-kubeconfig", token=plane.tokens[PRODUCT_USER]
        )
        log.info("Starting Prometheus, JupyterHub and the serving webhook")
        webhook = stack.enter_context(serving.Webhook(workspace.state / "webhook", ours))
        job = stack.enter_context(gpus.serving(gpus.Exporter(plane.api, workspace.homes)))
        prometheus = stack.enter_context(Prometheus(workspace.state / "prometheus", [job]))
        config = _hub_config(prometheus.url, idle_timeout, extra, department)
        hub = Hub(workspace.state / "hub", ours, NAMESPACE, port=port, config=config)
        stack.enter_context(hub)
        stack.callback(hub.stop)
        webhook.register(plane.api, NAMESPACE, PRODUCT_USER)

        first_window = None
        if department:
            log.info("Starting the labs' jobs, and reserving GPUs for the class")
            first_window = department.begin_work(plane.api, NAMESPACE, workspace.homes)
            department.submit_background_jobs(hub)

        connection = Connection(hub.url, hub.token, str(plane.kubeconfig), NAMESPACE)
        stack.enter_context(workspace.announce(connection))
        yield Deployment(plane, hub, webhook, prometheus, models, first_window)


def _hub_config(
    prometheus_url: str, idle_timeout: int | None, extra: str, department: Department | None
) -> str:
    """Return the demo's own config, and then `extra`, which loads the user's files."""
    dispatcher_args = list(DISPATCHER_ARGS)
    if department:
        dispatcher_args += department.dispatcher_args
        extra = _DEPARTMENT_CONFIG.format(groups=department.groups, extra=extra)
    if idle_timeout is None:
        idle_timeout = department.idle_timeout if department else 0
    own = _HUB_CONFIG.format(
        dispatcher_args=dispatcher_args, prometheus_url=prometheus_url, idle_timeout=idle_timeout
    )
    return own + extra


def _config_that_loads(files: Iterable[Path]) -> str:
    """Return config that loads these files in order. One that is not Python is refused now."""
    return "".join(_LOAD.format(path=str(_checked(file).absolute())) for file in files)


def _checked(file: Path) -> Path:
    try:
        compile(file.read_bytes(), file, "exec")
    except OSError as error:
        raise BadInputError(f"Cannot read --config {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise BadInputError(
            f"--config {file} is not Python: {error}. "
            f"Write it as a jupyterhub_config.py, with lines like c.GPUSpawner.gpu_setting = 2"
        ) from None
    return file


@dataclass(frozen=True, slots=True)
class Connection:
    """The content of demo.json. Scripts outside the project rely on these names."""

    url: str
    token: str
    kubeconfig: str
    namespace: str


class Workspace:
    """The demo's files, in a directory that may also hold the user's own.

    `state` lasts until the next run starts. `homes` holds users' work and is never emptied.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()
        self.state = self.directory / "demo-state"
        self.homes = self.directory / "demo-homes"
        self._connection_file = self.directory / "demo.json"
        self._marker = self.state / ".made-by-gpu-spawner"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other demos out, and clear what the last run left."""
        with ExitStack() as stack:
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
                lock = os.open(self.directory, os.O_RDONLY)
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._reset()
            except BlockingIOError as error:
                raise self._unusable("another demo is running there") from error
            except OSError as error:
                raise self._unusable(str(error.strerror)) from error
            yield

    @contextmanager
    def announce(self, connection: Connection) -> Iterator[None]:
        """Keep demo.json in place for the block. It appears whole, since scripts poll for it."""
        draft = write_private(self.state / "demo.json", json.dumps(asdict(connection), indent=2))
        try:
            draft.replace(self._connection_file)
            yield
        finally:
            self._connection_file.unlink(missing_ok=True)

    def _reset(self) -> None:
        if self._connection_file.exists() and not _is_connection(self._connection_file):
            raise self._unusable(f"it has a {self._connection_file.name} of its own")
        if self.state.exists():
            if not self._marker.exists():
                raise self._unusable(f"it has a {self.state.name} of its own")
            shutil.rmtree(self.state)
        self._connection_file.unlink(missing_ok=True)
        self.state.mkdir(mode=0o700)
        self._marker.touch()

    def _unusable(self, reason: str) -> BadInputError:
        return BadInputError(f"Cannot use {self.directory}: {reason}. Choose another with --dir.")


def _is_connection(path: Path) -> bool:
    try:
        Connection(**json.loads(path.read_text()))
    except (TypeError, ValueError):
        return False
    return True
