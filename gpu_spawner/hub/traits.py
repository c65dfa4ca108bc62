"""GPUSpawner's settings: only what is the hub's own. The rest is in the shared settings."""

import math
from typing import Any

from jupyterhub.traitlets import ByteSpecification
from traitlets import Bool, Callable, Dict, Float, Int, List, TraitError, Unicode, Union, validate
from traitlets.config import LoggingConfigurable

from gpu_spawner.core.model.job import MOST_JOBS
from gpu_spawner.core.model.settings import GpuSetting, Mode
from gpu_spawner.formats.appwrapper.wrapper import LONGEST_HOLD, MOST_OFFERS
from gpu_spawner.formats.times import parse_seconds
from gpu_spawner.history import database
from gpu_spawner.history.report import Prices
from gpu_spawner.telemetry import prometheus

HISTORY_OFF = "off"


class Seconds(Int):  # type: ignore[type-arg]
    """A trait of whole seconds, which may be given as a length such as "10m"."""

    def from_string(self, s: str) -> Any:
        try:
            return None if self.allow_none and s == "None" else math.ceil(parse_seconds(s))
        except ValueError as error:
            raise TraitError(f"GPUSpawner.{self.name}: {error}") from None

    def validate(self, obj: Any, value: Any) -> Any:
        return super().validate(obj, self.from_string(value) if isinstance(value, str) else value)


class GPUSpawnerTraits(LoggingConfigurable):
    gpu_setting = Union(
        [Int(), Unicode()],
        default_value="autodetect",
        help="""
        How many GPUs a user may choose: a number for a limit, "autodetect" for the most that
        one node has, or "hidden" for no choice. Where there may be nodes that cannot be seen,
        "autodetect" offers at least 8. It is enforced on the REST API too. GPUs that a profile or
        a hook sets are the site's own decision, and it does not limit them.
        """,
    ).tag(config=True)

    gpu_choice = Bool(
        None,
        allow_none=True,
        help="""
        Whether users choose GPUs themselves, with the options `gpu` and `gpu_model`.

        By default they do, unless the site may have its own rules for who gets a GPU:

        - a profile, a group's overrides or a trait such as `extra_resource_limits` gives GPUs: as
          a resource, a share such as `aliyun.com/gpu-mem`, a DRA claim or KAI's annotations
        - a profile has an option named `gpu`
        - `profile_list` or `group_overrides` is a callable
        - the site has its own `options_form` or `options_from_form`
        - the site's own code runs before the pod is created: `pre_spawn_hook`, `modify_pod_hook`,
          `auth_state_hook`, `apply_user_options`, its authenticator's `pre_spawn_start`, or a
          method of a subclass other than `get_env`, `get_args`, `progress`, `poll`, `stop` and
          those for its state

        True gives every user the choice even then, unless `gpu_setting` hides it. An
        `auth_state_hook` may set this for each user.
        """,
    ).tag(config=True)

    teams = Union(
        [List(Unicode()), Callable()],
        default_value=None,
        allow_none=True,
        help="""
        The teams whose quota this user may use, or a callable that takes the spawner and
        returns them. It may be async. By default they are the user's hub groups that are named
        like a leaf of a quota tree. A user with none goes to the team "default".
        """,
    ).tag(config=True)

    queue_priority = Int(0, help="This server's priority in the queue. Higher goes first.").tag(
        config=True
    )

    queue_timeout = Seconds(
        4 * 3600,
        min=1,
        help="""
        How many seconds a server may wait in line. `start_timeout` is counted apart, from the
        moment that its pod has a node.
        """,
    ).tag(config=True)

    place_timeout = Seconds(
        30 * 60,
        min=0,
        help="After a restart of the hub, how many seconds a waiting user's place is kept.",
    ).tag(config=True)

    turn_timeout = Seconds(
        5 * 60,
        min=0,
        max=LONGEST_HOLD,
        help="""
        For a user who works without a GPU while they wait, how many seconds the GPU is held when
        their turn comes. It is at most 900. With 0, nobody is offered to work while they wait.
        """,
    ).tag(config=True)

    max_missed_turns = Int(
        3,
        min=1,
        max=MOST_OFFERS,
        help="Such a user loses their place on missing this many turns. It is at most 10.",
    ).tag(config=True)

    gpu_idle_timeout = Seconds(
        0,
        min=0,
        help="""
        Stop a GPU server that has been idle for this many seconds, but only while somebody is
        waiting who could then start, and after a warning. Idle means that its GPUs are measured to
        do no work, by the package gpu-spawner-lab in its image or through `prometheus_url`. A
        server whose GPUs are not measured is never stopped as idle. 0 turns this off.
        """,
    ).tag(config=True)

    gpu_pool_idle_timeout = Seconds(
        0,
        min=0,
        help="""
        Stop a GPU server on a cloud or autoscaled node pool once it has been idle for this many
        seconds, even if nobody is waiting, so that its machine can be given back. The measure of
        idleness, the warning and "Keep it" are those of `gpu_idle_timeout`, which need not be
        set. 0 turns this off.
        """,
    ).tag(config=True)

    gpu_idle_warning = Seconds(
        None,
        allow_none=True,
        min=0,
        help="""
        How many seconds an idle server goes on running after its user is warned. By default
        that is 5 minutes, or the idle timeout if that is shorter.
        """,
    ).tag(config=True)

    gpu_idle_keeps = Int(
        3,
        min=0,
        help="""
        How many idle warnings in a row a user may end by pressing "Keep it". The count starts
        again when the server does some work.
        """,
    ).tag(config=True)

    prometheus_url = Unicode(
        help="""
        The address of a Prometheus that scrapes NVIDIA's or AMD's GPU exporter, such as
        "http://prometheus-operated.monitoring:9090". It measures what the package
        gpu-spawner-lab cannot: batch work, MIG instances, and servers whose image lacks that
        package. Pages show that use, and the idle limit and `last_activity` follow it.
        """,
    ).tag(config=True)

    prometheus_queries = Dict(
        Unicode(),
        key_trait=Unicode(),
        help="""
        PromQL to use in place of NVIDIA's and AMD's metrics, as for other GPUs. The key "busy"
        gives each GPU's activity from 0 to 1. "memory_used" and "memory_free" give bytes, and may
        be left out. Each series must have labels that name its pod and namespace.
        """,
    ).tag(config=True)

    prometheus_token_file = Unicode(
        help="A file with a bearer token for Prometheus. It is read again for each request.",
    ).tag(config=True)

    notify_urls = Union(
        [List(Unicode()), Unicode(), Callable()],
        allow_none=True,
        help="""
        Where to tell a user that their server has started after a wait, that their turn has come,
        or that it is about to be stopped. It is an Apprise URL or a list of them, in which
        `{username}` is filled in, or a callable that takes the spawner and returns URLs. That may
        be async. It needs the package `apprise`.
        """,
    ).tag(config=True)

    history_db_url = Unicode(
        help="""
        Where GPU runs are recorded: an SQLite file, or a URL such as
        "postgresql://user:password@host/database" or "mysql://...". By default it is the hub's own
        database if that is PostgreSQL or MySQL, and otherwise the file gpu-history.sqlite beside
        it. "off" records nothing.
        """,
    ).tag(config=True)

    history_retention_days = Float(
        730,
        min=0,
        help="How many days a run stays in the history after it has ended. 0 keeps it for ever.",
    ).tag(config=True)

    max_gpus_per_user = Int(
        0,
        min=0,
        help="""
        The most GPUs that one user's servers and jobs may have together. A server beyond that is
        refused, and a job waits. 0 is no cap.
        """,
    ).tag(config=True)

    max_jobs_per_user = Int(
        0,
        min=0,
        max=MOST_JOBS,
        help="""
        How many background jobs one user may have waiting or running, counting each member of an
        array. It is at most 10000, and 0 turns jobs off. `group_overrides` or an `auth_state_hook`
        may set it for each user.
        """,
    ).tag(config=True)

    heavy_cpu = Float(
        None,
        allow_none=True,
        help="A server that requests more CPUs than this is queued, even with no GPU.",
    ).tag(config=True)

    heavy_memory = ByteSpecification(
        None,
        allow_none=True,
        help='A server that requests more memory than this, such as "64G", is queued too.',
    ).tag(config=True)

    gpu_prices = Dict(
        Float(),
        key_trait=Unicode(),
        help="""
        What one GPU-hour of each model costs, such as {"Tesla-T4": 0.35}. With it, usage reports
        have a cost column.
        """,
    ).tag(config=True)

    stored_env_allowed = List(
        Unicode(),
        help="""
        The environment variables that a stored profile may set, as patterns such as "AWS_*".
        None by default. Those that the hub or the site sets, and those that begin with
        JUPYTERHUB_ or NVIDIA_, are never taken from a profile.
        """,
    ).tag(config=True)

    @validate("gpu_setting")
    def _check_gpu_setting(self, proposal: Any) -> Any:
        if GpuSetting.parse(proposal.value).mode is Mode.MEANINGLESS:
            raise TraitError(
                f"GPUSpawner.gpu_setting is {proposal.value!r}. "
                f'Set it to a whole number, "autodetect" or "hidden".'
            )
        return proposal.value

    @validate("history_db_url")
    def _check_history_db_url(self, proposal: Any) -> Any:
        if proposal.value not in ("", HISTORY_OFF):
            try:
                database.parse(proposal.value)
            except database.HistoryError as error:
                raise TraitError(str(error)) from None
        return proposal.value

    @validate("prometheus_url")
    def _check_prometheus_url(self, proposal: Any) -> Any:
        return proposal.value and str(prometheus.address(proposal.value))

    @validate("gpu_prices")
    def _check_gpu_prices(self, proposal: Any) -> Any:
        Prices(proposal.value)
        return proposal.value

    @validate("prometheus_queries")
    def _check_prometheus_queries(self, proposal: Any) -> Any:
        prometheus.check_queries(proposal.value)
        return proposal.value
