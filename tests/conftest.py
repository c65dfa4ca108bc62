"""Fixtures for every test. Nothing is started until a test asks for it."""

import gc
import signal
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings
from playwright.sync_api import Browser, Page, expect
from pytest_timeout import Settings

from gpu_spawner.demo import serving
from gpu_spawner.demo.control_plane import ControlPlane
from gpu_spawner.demo.hub import Hub
from gpu_spawner.demo.stand_ins import machines
from gpu_spawner.demo.stand_ins.kubelet import Kubelet
from gpu_spawner.formats.appwrapper import crds
from tests.support.audit import Audit
from tests.support.browser import launch
from tests.support.cluster import THRIFTY, Cluster
from tests.support.databases import MySQL, Postgres
from tests.support.dispatcher import SHARED, DispatcherProcess
from tests.support.forked import ForkedProcess
from tests.support.gpu_use import GpuUse, measured
from tests.support.hub import HubDriver, hub_config
from tests.support.relay import Relay
from tests.support.waiting import PATIENCE

# The same examples on every run, and no deadline for a busy machine to miss.
settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None)
settings.load_profile("quick")
expect.set_options(timeout=PATIENCE * 1000)

_LONGEST_FIRST = ("journeys", "lab", "simulation", "hub", "queue", "dispatch")
# The hub would hash the admin's token 16,384 times at each request, as it does any from its config.
_CHEAP_TOKENS = "from jupyterhub.orm import Hashed\nHashed.rounds = 1\n"
_TIMEOUT = pytest.StashKey[Settings]()


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Run the folders with long files first, so that no worker is left to finish one alone.

    A folder's files stay together, so its own control plane is started only once.
    """
    ranks = {f"tests/{folder}": rank for rank, folder in enumerate(_LONGEST_FIRST)}
    items.sort(key=lambda item: ranks.get("/".join(item.nodeid.split("/")[:2]), len(ranks)))


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, object, object]:
    # All that is imported stays, so the garbage collector need not keep walking through it.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer(item: pytest.Item, settings: Settings) -> Generator[None, bool, bool]:
    """Have the timeout recur, since an event loop can swallow one, and a clean-up can hang next."""
    item.stash[_TIMEOUT] = settings
    is_set = yield
    if signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.setitimer(signal.ITIMER_REAL, settings.timeout, settings.timeout)
    return is_set


@pytest.hookimpl(wrapper=True)
def pytest_exception_interact(node: pytest.Item | pytest.Collector) -> Generator[None]:
    """Keep a timeout for later subtests and the teardown. Any failure makes the plugin drop it."""
    yield
    if limit := node.stash.get(_TIMEOUT, None):
        node.config.hook.pytest_timeout_set_timer(item=node, settings=limit)


@pytest.fixture(scope="session")
def shared_or_none() -> Path | None:
    """Reference material that is kept beside the repository rather than in it."""
    path = Path(__file__).resolve().parents[2] / "shared"
    return path if path.is_dir() else None


@pytest.fixture(scope="session")
def shared(shared_or_none: Path | None) -> Path:
    if shared_or_none is None:
        pytest.skip("needs the reference material in ../shared")
    return shared_or_none


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ControlPlane]:
    directory = tmp_path_factory.mktemp("control-plane")
    kinds = [*crds.manifests(), *machines.CRDS, *serving.CRDS]
    with ControlPlane(directory, kinds, THRIFTY) as plane:
        yield plane


@pytest.fixture(scope="session")
def kubelet(
    control_plane: ControlPlane, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Kubelet]:
    with Kubelet(control_plane.api, tmp_path_factory.mktemp("pods")) as kubelet:
        yield kubelet


@pytest.fixture
def cluster(
    control_plane: ControlPlane, kubelet: Kubelet, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Cluster]:
    """A cluster with no nodes and no work, and a namespace of this test's own."""
    with Cluster(control_plane, tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def machine_controller(cluster: Cluster) -> Iterator[None]:
    """Nodes come and go for the MachineSets that `machines.pool_manifest` makes."""
    with machines.MachineController(cluster.plane.api):
        yield


@pytest.fixture
def relay(cluster: Cluster) -> Iterator[Relay]:
    """Whoever uses `relay.kubeconfig` reaches the API server over a network that can misbehave."""
    with Relay(cluster).running() as relay:
        yield relay


@pytest.fixture
def audit(cluster: Cluster) -> Audit:
    """It follows the namespace's pods from now on. End a trial of a fault with `audit.passes`."""
    return Audit(cluster)


@pytest.fixture
def gpu_use(cluster: Cluster, tmp_path_factory: pytest.TempPathFactory) -> Iterator[GpuUse]:
    """A Prometheus that measures every GPU pod. Give a hub `gpu_use.hub_config`."""
    with measured(cluster.plane.api, tmp_path_factory.mktemp("prometheus")) as use:
        yield use


@pytest.fixture(scope="session")
def postgres(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Postgres]:
    """A real server. `postgres.new_database()` gives the URL of an empty database."""
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(scope="session")
def mysql(tmp_path_factory: pytest.TempPathFactory) -> Iterator[MySQL]:
    """Like `postgres`."""
    with MySQL(tmp_path_factory.mktemp("mysql")) as server:
        yield server


@pytest.fixture
def start_hub(
    cluster: Cluster, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., HubDriver]]:
    """Start hubs in the test's namespace. Their servers are fakes, unless `lab` is true."""
    with ExitStack() as stack:

        def start(
            config: str = "",
            *,
            lab: bool = False,
            kubeconfig: Path | None = None,
            env: Mapping[str, str] | None = None,
        ) -> HubDriver:
            hub = Hub(
                tmp_path_factory.mktemp("hub"),
                kubeconfig or cluster.kubeconfig,
                cluster.namespace,
                config=_CHEAP_TOKENS + hub_config(config, lab=lab),
                env={**SHARED, **(env or {})},
                run=ForkedProcess,
            )
            # pytest shows this only for a test that fails.
            stack.callback(lambda: hub.log.exists() and print(hub.log.read_text()))
            return HubDriver(stack.enter_context(hub))

        yield start


@pytest.fixture
def start_dispatcher(
    cluster: Cluster, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., DispatcherProcess]]:
    """Start dispatchers with these arguments. Their Lease is in the test's namespace."""
    with ExitStack() as stack:

        def start(*args: str, kubeconfig: Path | None = None, **options) -> DispatcherProcess:
            log = tmp_path_factory.mktemp("dispatcher") / "log"
            dispatcher = DispatcherProcess(kubeconfig or cluster.kubeconfig, log, args, **options)
            stack.callback(lambda: print(dispatcher.log()))
            stack.callback(dispatcher.kill)
            return dispatcher

        yield start


# One for each test: while Playwright is open its event loop is running in this thread, and no
# async test can start.
@pytest.fixture
def browser() -> Iterator[Browser]:
    """`browser.new_page()` has cookies of its own, so each page can be a different user."""
    with launch() as browser:
        yield browser


@pytest.fixture
def page(browser: Browser) -> Page:
    return browser.new_page()
