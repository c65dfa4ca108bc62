"""Reading a real Prometheus, and what is said when that fails."""

import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from prometheus_client import Metric

from gpu_spawner.demo.process import LOOPBACK, free_ports
from gpu_spawner.demo.prometheus import Prometheus as Server
from gpu_spawner.demo.stand_ins import gpus
from gpu_spawner.hub.traits import GPUSpawnerTraits
from gpu_spawner.telemetry.prometheus import Prometheus, PrometheusReader
from tests.support.waiting import soon

UTIL = "DCGM_FI_DEV_GPU_UTIL"
SAMPLES = [
    (UTIL, {"namespace": "ns", "pod": "ada"}, 40),
    ("DCGM_FI_DEV_FB_USED", {"namespace": "ns", "pod": "ada"}, 1024),
    ("DCGM_FI_DEV_FB_FREE", {"namespace": "ns", "pod": "ada"}, 3072),
    (UTIL, {"namespace": "other", "pod": "ada"}, 0),
    (UTIL, {"pod_namespace": "ns", "pod_name": "old-exporter"}, 30),
    ("DCGM_FI_PROF_GR_ENGINE_ACTIVE", {"namespace": "ns", "pod": "mig", "GPU_I_ID": "3"}, 0.25),
    (UTIL, {"gpu": "7"}, 0),
    ("gpu_gfx_activity", {"namespace": "ns", "pod": "amd"}, 60),
    ("gpu_used_vram", {"namespace": "ns", "pod": "amd"}, 2),
]
# How a site's scrape job may treat the exporter's labels.
JOBS = {
    "renamed": {},
    "honoured": {"honor_labels": True},
    "half-renamed": {"relabel_configs": [{"action": "labeldrop", "regex": "pod"}]},
}


class Fixed:
    def collect(self):
        for name, labels, value in SAMPLES:
            metric = Metric(name, "", "gauge")
            metric.add_sample(name, labels, value)
            yield metric


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Each job's namespaces begin with its own name."""

    def prefixed(name):
        return [
            {
                "source_labels": [label],
                "regex": "(ns|other)",
                "target_label": label,
                "replacement": f"{name}-$1",
            }
            for label in ("namespace", "exported_namespace", "pod_namespace")
        ]

    with gpus.serving(Fixed()) as job:
        jobs = [
            job | options | {"job_name": name, "metric_relabel_configs": prefixed(name)}
            for name, options in JOBS.items()
        ]
        with Server(tmp_path_factory.mktemp("prometheus"), jobs) as server:
            yield server.url


async def read(reader, pod):
    async def polled():
        await reader.poll()
        assert not reader.problem
        return reader.of(pod)

    return await soon(polled)


async def problem_at(url, queries=None, **options):
    reader = PrometheusReader(Prometheus(url, **options), queries or {})
    await reader.poll()
    return reader.problem


@pytest.mark.parametrize("job", JOBS)
async def test_each_spelling_of_the_labels_is_read(url, job):
    reader = PrometheusReader(Prometheus(f" {url}/ "), {})
    ada = await read(reader, f"{job}-ns/ada")
    assert (ada.busy, ada.memory_used, ada.memory_total) == (0.4, 2**30, 2**32)
    assert reader.of(f"{job}-other/ada").idle_since
    assert reader.of(f"{job}-ns/old-exporter").busy == 0.3
    assert reader.of(f"{job}-ns/mig").busy == 0.25
    assert reader.of(f"{job}-ns/amd") is None


async def test_the_queries_can_be_replaced(url):
    queries = {"busy": "gpu_gfx_activity / 100  # AMD", "memory_used": "gpu_used_vram * 2^20"}
    reader = PrometheusReader(Prometheus(url), queries)
    amd = await read(reader, "renamed-ns/amd")
    assert (amd.busy, amd.memory_used, amd.memory_total) == (0.6, 2**21, None)
    assert reader.of("renamed-ns/ada") is None


async def test_a_wrong_query_or_path_names_its_setting(url):
    assert "parse error" in (problem := await problem_at(url, {"busy": "sum("}))
    assert "`prometheus_queries`" in problem
    assert "should end before /api/v1" in await problem_at(f"{url}/api/v1/query")


async def test_a_closed_port_is_reported_without_the_password():
    problem = await problem_at(f"http://ada:secret@{LOOPBACK}:{free_ports(1)[0]}")
    assert "cannot be reached" in problem
    assert "secret" not in problem


async def test_a_server_that_never_answers_is_given_up():
    with socket.create_server((LOOPBACK, 0)) as server:
        url = f"http://{LOOPBACK}:{server.getsockname()[1]}"
        assert "did not answer within 0.1 s" in await problem_at(url, timeout=0.1)


@contextmanager
def refusing_proxy(seen):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            seen.append(self.headers["Authorization"])
            self.send_error(403)

    with HTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}"
        finally:
            server.shutdown()


async def test_the_token_is_read_for_each_request(tmp_path):
    token, seen = tmp_path / "token", []
    with refusing_proxy(seen) as url:
        reader = PrometheusReader(Prometheus(url, str(token)), {})
        await reader.poll()
        assert "No such file" in reader.problem
        for text in ("first\n", "second"):
            token.write_text(text)
            await reader.poll()
    assert seen == ["Bearer first", "Bearer second"]
    assert "(403). Check `prometheus_token_file`" in reader.problem


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        ({"prometheus_url": "prometheus:9090"}, "such as"),
        ({"prometheus_queries": {"bussy": "up"}}, '"bussy" is not one of its keys'),
        ({"prometheus_queries": {"memory_used": "up"}}, 'under the key "busy"'),
    ],
)
def test_a_bad_setting_is_refused(setting, says):
    with pytest.raises(ValueError, match=says):
        GPUSpawnerTraits(**setting)
