"""Checks of what is recorded: whose GPU use is measured, and whether hubs save their runs."""

import re

from gpu_spawner.cli.doctor.site import FAILED, OK, WARNING, Finding, Result, Site
from gpu_spawner.core.messages.phrases import plural
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.kube.hub_reports import UseReport
from gpu_spawner.telemetry.prometheus import PrometheusReader, use_report
from gpu_spawner.telemetry.use import gpus_by_pod

_CHECK_THE_EXPORTER = (
    "Unless it has just started, check that NVIDIA's or AMD's exporter on its node is scraped, and "
    "that it names pods. NVIDIA's needs DCGM_EXPORTER_KUBERNETES=true, with "
    "KUBERNETES_VIRTUAL_GPUS=true for shared GPUs and KUBERNETES_ENABLE_DRA=true for DRA."
)
_CHECK_THE_QUERY = (
    'Unless it has just started, check that the query "busy" gives a series for each of its GPUs, '
    "from 0 to 1, with labels that name its pod and namespace."
)
_FLAGS = {
    "`prometheus_url`": "--prometheus-url",
    "`prometheus_token_file`": "--prometheus-token-file",
    "`prometheus_queries`": "--prometheus-query, or else the hub's `prometheus_queries`",
}
_UNSAVED = "Mend that, or set GPUSpawner.history_db_url. Until then, reports lack runs."
_LOST = "Reports on that time are incomplete. Restore a backup of the history if you have one."
_WHAT_FOLLOWS = (
    "Such a server is never stopped for `gpu_idle_timeout`, but jupyterhub-idle-culler may stop it "
    "while its GPU works."
)


async def check_gpu_use(site: Site) -> list[Finding]:
    reports = [hub.use for hub in site.hubs if hub.use]
    if given := site.prometheus:
        queries = given.replacements or next((one.queries for one in reports if one.queries), {})
        reader = PrometheusReader(given.prometheus, queries)
        return [("prometheus", await _from_here(site.cluster, reader))]
    return [("prometheus" if one.source else "gpu-use", _by_the_hub(one)) for one in reports]


async def _from_here(cluster: Cluster, reader: PrometheusReader) -> Result:
    pods = gpus_by_pod(cluster.snapshot())
    await reader.poll()
    unknown = {key: "" for key, held in pods.items() if not reader.of(key, 0, held.gpus)}
    found = use_report(reader, len(pods), unknown)
    if found.problem:
        return FAILED, re.sub("|".join(_FLAGS), lambda setting: _FLAGS[setting[0]], found.problem)
    if found.unknown:
        return WARNING, f"{_lacks_samples(found)}. {_what_to_check(found)}"
    if not found.measured:
        return OK, f"{found.source} answers. No GPU pod is running, so it has no samples to check."
    return OK, f"{found.source} answers, and no running GPU pod lacks samples."


def _by_the_hub(found: UseReport) -> Result:
    if found.problem:
        return FAILED, (
            f"{found.problem} Until then, only servers that report their own use are measured, "
            "and no other is stopped as idle."
        )
    if found.unknown and found.source:
        return WARNING, (
            f"{_lacks_samples(found)}, and no server's own report makes up for them. "
            f"{_WHAT_FOLLOWS} {_what_to_check(found)}"
        )
    if found.unknown:
        servers = plural(found.unknown + found.measured, "running GPU server")
        reasons = " ".join(f"A server is not measured if {reason}." for reason in found.reasons)
        return WARNING, (
            f"GPU use is not measured for {found.unknown} of {servers} ({_examples(found)}). "
            f"{_WHAT_FOLLOWS} {reasons}"
        )
    answers = f"{found.source} answers. " if found.source else ""
    if not found.measured:
        needs = "" if found.source else " Without Prometheus, their images need gpu-spawner-lab."
        return OK, (
            f"{answers}No GPU server is running, so it is not known whether their use will be "
            f"measured.{needs} Start one, and check again."
        )
    return OK, f"{answers}GPU use is measured for every running GPU server ({found.measured})."


def _lacks_samples(found: UseReport) -> str:
    pods = plural(found.unknown, "GPU pod")
    return f"{found.source} has no current samples for {pods} ({_examples(found)})"


def _what_to_check(found: UseReport) -> str:
    return _CHECK_THE_QUERY if found.queries else _CHECK_THE_EXPORTER


def _examples(found: UseReport) -> str:
    return ", ".join(found.examples) + (", ..." if found.unknown > len(found.examples) else "")


async def check_history(site: Site) -> list[Finding]:
    unsaved = [(FAILED, f"{hub.history} {_UNSAVED}") for hub in site.hubs if hub.history]
    lost = [(WARNING, f"{hub.gaps} {_LOST}") for hub in site.hubs if hub.gaps]
    return [("history", result) for result in (*unsaved, *lost)]
