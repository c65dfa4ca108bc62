"""The chart's copy of the webhook configurations. `python -m tests.deploy.webhooks` writes it."""

import json
from pathlib import Path

import yaml

from gpu_spawner.serving.registration import configurations

FILE = Path(__file__).parents[2] / "deploy" / "chart" / "files" / "webhooks.yaml"
_HEADER = "# `python -m tests.deploy.webhooks` writes this from gpu_spawner.serving.registration.\n"


def text():
    client = {"service": {"namespace": "$NAMESPACE", "name": "gpu-spawner-webhook"}}
    # Through JSON, so that parts which are shared do not become YAML aliases.
    plain = json.loads(json.dumps(configurations(client, "$NAMESPACE", ["$DISPATCHER"])))
    return _HEADER + yaml.safe_dump(plain, sort_keys=False, default_flow_style=False, width=90)


if __name__ == "__main__":
    FILE.write_text(text())
