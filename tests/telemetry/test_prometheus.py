"""Reading a real Prometheus, and what is said when that fails."""

import socket

import pytest

from gpu_spawner.demo.process import LOOPBACK, free_ports
from gpu_spawner.demo.prometheus import Prometheus as Server
from gpu_spawner.demo.stand_ins import gpus
from gpu_spawner.demo.stand_ins.gpus import Gpu, amd_samples, dcgm_samples
from gpu_spawner.hub.traits import GPUSpawnerTraits
from gpu_spawner.telemetry.prometheus import Prometheus, PrometheusReader
from tests.support.gpu_use import managed_prometheus
from tests.support.prometheus import Prometheus as Client
from tests.support.waiting import eventually, soon

UTIL = "DCGM_FI_DEV_GPU_UTIL"
CARD, SLICE = Gpu("", 5120), Gpu("1g.5gb", 5120)
SAMPLES = [
    *dcgm_samples("GPU-a", CARD, {"ns/ada": 40}),
    *dcgm_samples("GPU-b", CARD, {"other/ada": 0}),
    *dcgm_samples("GPU-c", SLICE, {"ns/mig": 25}),
    *dcgm_samples("GPU-d", CARD, {"ns/unseen": 80, "ns/beside-unseen": 0}, shared=True),
    *dcgm_samples("GPU-e", CARD, {"ns/seen": 80, "ns/beside-seen": 0}, shared=True, host_pid=True),
    *dcgm_samples("GPU-f", CARD, {"ns/resting": 0}, shared=True),
    *dcgm_samples("GPU-g", CARD, {"ns/half-measured": 0}),
    (UTIL, {"pod_namespace": "ns", "pod_name": "old-exporter", "uuid": "GPU-h"}, 30),
    (UTIL, {"gpu": "7", "UUID": "GPU-free"}, 0),
    (UTIL, {"namespace": "ns", "pod": "blank", "UUID": "GPU-i"}, 2**63 - 16),
    ("DCGM_FI_PROF_GR_ENGINE_ACTIVE", {"namespace": "ns", "pod": "blank", "UUID": "GPU-i"}, 0),
    *amd_samples(0, "ns/amd", 50),
    *amd_samples(1, "ns/amd", 0),
    *amd_samples(2, "ns/amd-bare", 50, prefix=""),
    *amd_samples(3, "ns/amd-partition", 70, partition=1),
]
# How a site's scrape job may treat the exporter's labels.
JOBS = {
    "renamed": {},
    "honoured": {"honor_labels": True},
    "half-renamed": {"relabel_configs": [{"action": "labeldrop", "regex": "pod"}]},
}


class Fixed:
    def collect(self):
        return gpus.as_metrics(SAMPLES)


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
            scraped_twice = "count_over_time(up[1m]) > 1"
            eventually(lambda: len(Client(server.url).query(scraped_twice)) == len(JOBS))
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
    assert (ada.busy, ada.memory_used, ada.memory_total) == (0.4, 2**30, 5 * 2**30)
    assert reader.of(f"{job}-other/ada").idle_since
    assert reader.of(f"{job}-ns/old-exporter").busy == 0.3
    assert reader.of(f"{job}-ns/mig").busy == 0.25


@pytest.mark.parametrize("queries", [{}, {"busy": f'{UTIL}{{job=~".+"}} / 100'}])
@pytest.mark.parametrize("job", JOBS)
async def test_a_busy_pod_is_not_idle_where_the_exporter_cannot_see_its_processes(
    url, job, queries
):
    reader = PrometheusReader(Prometheus(url), queries)
    await read(reader, f"{job}-ns/unseen")
    expected = {"unseen": 0.8, "beside-unseen": 0.8, "seen": 0.8, "beside-seen": 0, "resting": 0}
    uses = {pod: reader.of(f"{job}-ns/{pod}") for pod in expected}
    assert {pod: use.busy for pod, use in uses.items()} == expected
    assert {pod for pod, use in uses.items() if use.idle_since} == {"beside-seen", "resting"}
    assert uses["unseen"].memory_used == (None if queries else 2**31)


async def test_what_is_not_measured_is_neither_work_nor_rest(url):
    reader = PrometheusReader(Prometheus(url), {})
    assert (await read(reader, "renamed-ns/blank")).idle_since
    assert reader.of("renamed-ns/half-measured").idle_since
    assert reader.of("renamed-ns/half-measured", gpus=2) is None


async def test_amds_exporter_is_read_with_or_without_its_prefix(url):
    reader = PrometheusReader(Prometheus(url), {})
    bare = await read(reader, "renamed-ns/amd-bare")
    assert (bare.busy, bare.memory_used, bare.memory_total) == (0.5, 6 * 2**30, 24 * 2**30)
    two_cards = reader.of("renamed-ns/amd", gpus=2)
    assert (two_cards.busy, two_cards.at_work, two_cards.memory_total) == (0.25, 0.5, 48 * 2**30)
    assert reader.of("renamed-ns/amd-partition").busy == pytest.approx(0.7)
    assert reader.of("renamed-ns/amd-partition", gpus=2) is None


async def test_the_queries_can_be_replaced(url):
    queries = {"busy": "gpu_gfx_activity / 100  # AMD", "memory_used": "gpu_used_vram * 2^20"}
    reader = PrometheusReader(Prometheus(url), queries)
    amd = await read(reader, "renamed-ns/amd-bare")
    assert (amd.busy, amd.memory_used, amd.memory_total) == (0.5, 6 * 2**30, None)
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


@pytest.mark.parametrize("queries", [{}, {"busy": f"{UTIL} / 100"}])
async def test_googles_managed_prometheus_takes_the_queries(url, tmp_path, queries):
    (token := tmp_path / "token").write_text("secret")
    with managed_prometheus(url, "secret") as managed:
        reader = PrometheusReader(Prometheus(managed, str(token)), queries)
        assert (await read(reader, "renamed-ns/ada")).busy == 0.4
        regex = {"busy": '{__name__=~"DCGM.*UTIL"}'}
        assert "unsupported matchtype" in await problem_at(managed, regex, token_file=str(token))


async def test_the_token_is_read_for_each_request(url, tmp_path):
    token, problems = tmp_path / "token", []
    with managed_prometheus(url, "second") as managed:
        reader = PrometheusReader(Prometheus(managed, str(token)), {"busy": "up"})
        for text in ("first", "second\n", ""):
            await reader.poll()
            problems.append(reader.problem)
            token.write_text(text)
    assert "No such file" in problems[0]
    assert "(403). Check `prometheus_token_file`" in problems[1]
    assert not problems[2]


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
