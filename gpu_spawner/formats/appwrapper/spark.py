"""A SparkApplication's pods, which are described in Spark's terms and not by a pod template."""

import re
from collections.abc import Iterator
from dataclasses import replace

from gpu_spawner.core.model.resources import CPU, MEMORY
from gpu_spawner.formats.appwrapper.part import Part, Pods, up_to
from gpu_spawner.formats.kind import FormatError, Quantities, amounts

_JVM_SIZE = re.compile(r"([0-9]{1,12})(?:([kmgt])i?b?)?")
_LEAST_OVERHEAD = 384 * 2**20


def spark_pods(spec: Part) -> Iterator[Pods]:
    conf, dynamic = spec / "sparkConf", spec / "dynamicAllocation"

    def either(field: str) -> int:
        return dynamic.count(field, conf.count(f"spark.dynamicAllocation.{field}", 0))

    yield _role(spec, "driver", 1)
    count = (spec / "executor").count("instances", conf.count("spark.executor.instances", 1))
    if dynamic.get("enabled", False) or conf.get("spark.dynamicAllocation.enabled", False):
        count = max(count, either("initialExecutors"), either("minExecutors"))
        most = either("maxExecutors") or None
        yield up_to(_role(spec, "executor", count), most, f"{dynamic.path}.maxExecutors")
    else:
        yield _role(spec, "executor", count)


def _role(spec: Part, name: str, count: int) -> Pods:
    role, conf = spec / name, spec / "sparkConf"
    gpu, setting = role / "gpu", f"spark.{name}.resource.gpu"
    device = gpu.get("name", f"{conf.get(f'{setting}.vendor', 'nvidia.com')}/gpu")
    heap = _size(role, "memory", "1g")
    overhead = _size(role, "memoryOverhead", "0") or max(heap // 10, _LEAST_OVERHEAD)
    written: Quantities = {
        CPU: str(role.fields.get("coreRequest", role.count("cores", 1))),
        MEMORY: heap + overhead,
        device: max(gpu.count("quantity", 0), conf.count(f"{setting}.amount", 0)),
    }
    own = amounts(written, role.path).positive()
    # The operator writes these fields of the role over those of its optional template.
    template = role / "template"
    placed = {
        k: role.fields[k] for k in ("nodeSelector", "affinity", "tolerations") if k in role.fields
    }
    pods = Part({"spec": (template / "spec").fields | placed}, template.path).pods(count)
    return replace(pods, first=replace(pods.first, requests=pods.first.requests.at_least(own)))


def _size(role: Part, field: str, default: str) -> int:
    written = str(role.fields.get(field, default))
    if not (match := _JVM_SIZE.fullmatch(written.lower())):
        raise FormatError(f'{role.path}.{field}: "{written}" is not a size. Write 512m or 4g.')
    return int(match[1]) << 10 * " kmgt".index(match[2] or "m")
