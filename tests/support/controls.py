"""Running an admin's controls on the command line."""

from click.testing import CliRunner

from gpu_spawner.cli import main
from tests.support.manifests import wrapper

HOUR = 3600


def run(kubeconfig, *args, exits=0):
    result = CliRunner().invoke(main, args, env={"KUBECONFIG": str(kubeconfig)})
    assert result.exit_code == exits, (result.output, result.exception)
    return result.output


def timed(name, user="", gpus=1):
    limit = {"dispatchDuration": {"limit": HOUR}}
    return wrapper(name, gpus=gpus, annotations={"gpu-spawner/user": user}, schedulingSpec=limit)
