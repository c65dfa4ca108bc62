"""The variables by which a container finds the Services of its namespace, and the API server."""

from collections.abc import Iterator

from gpu_spawner.demo.api import Api
from gpu_spawner.formats.kind import Json


def variables(api: Api, pod: Json) -> dict[str, str]:
    found = api.get("/api/v1/namespaces/default/services", fieldSelector="metadata.name=kubernetes")
    services = found["items"]
    if pod["spec"].get("enableServiceLinks", True):
        services += api.get(f"/api/v1/namespaces/{pod['metadata']['namespace']}/services")["items"]
    return {
        f"{service['metadata']['name']}_{suffix}".upper().replace("-", "_"): value
        for service in services
        if service["spec"].get("clusterIP", "None") != "None"
        for suffix, value in _by_suffix(service["spec"]["clusterIP"], service["spec"]["ports"])
    }


def _by_suffix(address: str, ports: list[Json]) -> Iterator[tuple[str, str]]:
    yield "service_host", address
    for port in ports:
        number, protocol = str(port["port"]), port["protocol"].lower()
        url, link = f"{protocol}://{address}:{number}", f"port_{number}_{protocol}"
        if port is ports[0]:
            yield from {"service_port": number, "port": url}.items()
        if "name" in port:
            yield f"service_port_{port['name']}", number
        yield link, url
        yield f"{link}_proto", protocol
        yield f"{link}_port", number
        yield f"{link}_addr", address
