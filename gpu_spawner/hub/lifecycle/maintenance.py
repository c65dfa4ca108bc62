"""Telling a server's user that its node is due for maintenance while it may still be running."""

import math

from gpu_spawner.core.messages import running
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.clock import time_of_day
from gpu_spawner.hub.lifecycle.account_records import Account, News
from gpu_spawner.kube.cluster import Cluster


def add_to(account: Account, spawner: SpawnerBase, cluster: Cluster, queued: bool) -> None:
    pod = cluster.watch(PODS).records.get(f"{spawner.namespace}/{spawner.pod_name}")
    due = [
        (window.start, one.stops and queued)
        for one in (cluster.snapshot().reservations if pod and pod.node else ())
        if pod and one.node == pod.node and (window := one.window(account.now))
    ]
    start, stops = min(due, default=(math.inf, False))
    if start < (account.ends_at or math.inf):
        message = running.maintenance_due(time_of_day(start), stops)
        account.news.append(News(f"due:{spawner.run_id}:{start}", "maintenance", message))
        account.maintenance_at = start
        if not account.warning:
            account.message = f"{account.message} {message}"
