"""`gpu-spawner serving`: the webhook, and the commands that apply its policy by hand."""

import base64
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import IO

import click
import yaml

from gpu_spawner.cli import inputs
from gpu_spawner.cli.connection import run_server, run_with_queue
from gpu_spawner.cli.inputs import OpenFiles
from gpu_spawner.cli.output import BadInput, log_as, warn
from gpu_spawner.cli.tables import show
from gpu_spawner.core.messages.phrases import capitalised, escaped
from gpu_spawner.core.model.gpus import LARGEST_USUAL_NODE, MOST_GPUS
from gpu_spawner.core.model.settings import Mode
from gpu_spawner.formats import snapshot
from gpu_spawner.formats.files import Document, Files
from gpu_spawner.formats.kind import FormatError, Json, without_blanks
from gpu_spawner.formats.kserve.inference_service import SERVICES
from gpu_spawner.formats.kserve.llm_inference_service import LLM_SERVICES, LlmService
from gpu_spawner.formats.kserve.serving_runtime import RUNTIMES, Runtime
from gpu_spawner.queue import Queue, QueueError
from gpu_spawner.serving import manifests
from gpu_spawner.serving.capacity import CapacityCheck
from gpu_spawner.serving.gpu_limit import meaningless
from gpu_spawner.serving.policy import KINDS, Finding, Policy, policy_for_all, watch_serving
from gpu_spawner.serving.registration import configurations
from gpu_spawner.serving.webhook import Certificate, serve

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.group()
def serving() -> None:
    """The GPU policy for KServe model servers. Without -f, these read the live cluster."""


@serving.command()
@click.option("--cert", type=_FILE, required=True, help="PEM. It is reloaded when it changes.")
@click.option("--key", type=_FILE, required=True)
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(1, 65535), default=8443, show_default=True)
def webhook(cert: Path, key: Path, host: str, port: int) -> None:
    """Serve the admission webhook."""
    log_as("webhook")
    try:
        certificate = Certificate(cert, key)
    except OSError as error:
        raise BadInput(
            f"{cert} and {key} are not a PEM certificate and its key ({error})."
        ) from None
    run_server(serve(host, port, certificate), host, port)


@serving.command("webhook-config")
@click.option("--namespace", required=True, help="The webhook's own, which is never reviewed.")
@click.option("--ca", type=click.File("rb"), required=True, help="What signed its certificate.")
@click.option("--url", help="Where it is, if not behind the Service gpu-spawner-webhook.")
@click.option(
    "--dispatcher",
    "dispatchers",
    multiple=True,
    metavar="USER",
    help="Who may lift gates. By default, the service account gpu-spawner-dispatcher.",
)
def webhook_config(
    namespace: str, ca: IO[bytes], url: str | None, dispatchers: tuple[str, ...]
) -> None:
    """Print the webhook configurations, for `kubectl apply -f -`."""
    client: Json = (
        {"url": url}
        if url
        else {"service": {"namespace": namespace, "name": "gpu-spawner-webhook"}}
    )
    client["caBundle"] = base64.b64encode(ca.read()).decode()
    users = dispatchers or [f"system:serviceaccount:{namespace}:gpu-spawner-dispatcher"]
    click.echo(
        yaml.safe_dump_all(configurations(client, namespace, users), sort_keys=False), nl=False
    )


@serving.command()
@inputs.files_option
@inputs.output_option
def options(files: OpenFiles, more: OpenFiles, output: str) -> None:
    """List the GPU counts that each runtime offers."""
    policy, _ = _load(files + more)
    _warn_if_no_runtime(policy)
    rows = []
    for runtime in _runtimes(policy):
        if warning := meaningless(runtime):
            warn(warning)
        if runtime.setting.mode is Mode.AUTODETECT and not policy.capacity:
            warn(f"{runtime.title} autodetects. Pass the Nodes too.")
        choices = policy.gpu_limit_of(runtime).choices(LARGEST_USUAL_NODE if policy.capacity else 0)
        rows.append({"runtime": runtime.name, "namespace": runtime.namespace, "choices": choices})
    show(rows, ["runtime", "namespace", "choices"], output)


@serving.command()
@inputs.files_option
@click.option("--gpus", type=click.IntRange(0, MOST_GPUS), required=True, help="For each pod.")
@click.option("--runtime", "name", default="", help="[NAMESPACE/]NAME, if there are several.")
@click.option("--resource", default="", help="By default the runtime's own, else nvidia.com/gpu.")
def render(files: OpenFiles, more: OpenFiles, gpus: int, name: str, resource: str) -> None:
    """Print a runtime with this many GPUs, ready to apply."""
    policy, _ = _load(files + more)
    if resource and not policy.settings.is_gpu(resource):
        raise BadInput(f"--resource {resource} is no GPU. Add it to the setting gpuResources.")
    runtime = _the_runtime(policy, name)
    manifest = manifests.render(runtime, gpus, resource, policy.settings)
    finding = policy.judge_runtime(
        replace(runtime, spec=RUNTIMES.from_json(manifest).spec, manifest=manifest)
    )
    # The GPU limit is that of the runtime as it was, or `hidden` would allow whatever was rendered.
    finding.refusal = policy.gpu_limit_of(runtime).objection(gpus) or finding.refusal
    finding.title = runtime.name
    for warning in finding.warnings:
        if warning not in finding.refusal:
            warn(warning)
    if finding.refusal:
        raise click.ClickException(finding.message)
    if warning := manifests.flags_warning(manifest["spec"]):
        warn(warning)
    rendered = yaml.safe_dump(manifest, sort_keys=False, allow_unicode=True)
    if escaped(rendered) != rendered:
        # An escape keeps its value only in double quotes, which YAML uses for its own escapes.
        rendered = yaml.safe_dump(manifest, sort_keys=False)
    # As bytes, because kubectl reads UTF-8 whatever the locale is.
    click.echo(rendered.encode(), nl=False)


@serving.command()
@inputs.files_option
@inputs.output_option
def check(files: OpenFiles, more: OpenFiles, output: str) -> None:
    """Judge InferenceServices and LLMInferenceServices, as the webhook would."""
    policy, documents = _load(files + more)
    llms = policy.source.records(LLM_SERVICES)
    if policy.source.records(SERVICES):
        _warn_if_no_runtime(policy)
    elif not (_runtimes(policy) or llms):
        warn("there is no runtime and no InferenceService to check.")
    findings = [_check_runtime(policy, runtime) for runtime in _runtimes(policy)]
    findings = [finding for finding in findings if finding.refusal or finding.warnings]
    findings += (
        _check_service(policy, d) for d in documents if d.kind.lower() == "inferenceservice"
    )
    if not documents:
        findings += map(policy.judge_service, policy.source.records(SERVICES))
    findings += (_check_llm(policy, service) for service in llms)
    rows = [
        {
            "name": finding.title,
            "allowed": not finding.refusal,
            "message": finding.refusal or " ".join(finding.warnings),
            "warnings": finding.warnings,
        }
        for finding in findings
    ]
    show(rows, ["name", "allowed", "message"], output)
    sys.exit(any(finding.refusal for finding in findings))


def _check_runtime(policy: Policy, runtime: Runtime) -> Finding:
    manifest = without_blanks(runtime.manifest)
    manifests.complete_runtime(manifest["spec"], policy.settings)
    return policy.judge_runtime(replace(runtime, spec=RUNTIMES.from_json(manifest).spec))


def _check_service(policy: Policy, document: Document) -> Finding:
    try:
        manifest = without_blanks(document.body)
        policy.complete(manifest)
        return policy.judge_service(SERVICES.from_json(manifest))
    except FormatError as error:
        raise document.error(error) from None


def _check_llm(policy: Policy, service: LlmService) -> Finding:
    try:
        return policy.judge_llm(service)
    except FormatError as error:
        raise FormatError(f"{service.title}, merged with its configs: {error}") from None


def _load(files: OpenFiles) -> tuple[Policy, list[Document]]:
    if not files:
        return run_with_queue(_from_cluster), []
    documents = inputs.documents_in(files)
    source = Files(documents, (*snapshot.KINDS, *KINDS))
    inputs.note_passed_over(source.passed_over)
    cluster = replace(snapshot.build_snapshot(source), scale_up=True)
    capacity = CapacityCheck.of(cluster, time.time()) if cluster.nodes or cluster.pools else None
    return Policy(source, capacity), documents


async def _from_cluster(queue: Queue) -> Policy:
    await watch_serving(queue.cluster)
    policy = await policy_for_all(queue)
    if policy.trouble:
        raise QueueError(capitalised(policy.trouble))
    if unread := queue.cluster.trouble(LLM_SERVICES):
        warn(unread)
    return policy


def _runtimes(policy: Policy) -> list[Runtime]:
    found = policy.runtimes(namespace="")
    return [*found.own, *found.templates, *found.cluster]


def _the_runtime(policy: Policy, name: str) -> Runtime:
    """Return the runtime of this name: a tenant's own, else a template, else the cluster's."""
    found = policy.runtimes(namespace="")
    for group in (found.own, found.templates, found.cluster):
        matches = [r for r in group if name in ("", r.name, f"{r.namespace}/{r.name}")]
        if len(matches) > 1:
            names = ", ".join(f"{r.namespace}/{r.name}".lstrip("/") for r in matches)
            raise BadInput(f"There are several runtimes: {names}. Pick one with --runtime.")
        if matches:
            return matches[0]
    raise BadInput(f"There is no runtime {name}".strip() + ". Pass one with -f.")


def _warn_if_no_runtime(policy: Policy) -> None:
    if not _runtimes(policy):
        warn("there is no runtime. Apply one, or pass it with -f.")
