"""The spawn options: their names in `user_options` and in the form, and how they name GPUs."""

from gpu_spawner.core.model.gpus import GpuNeed
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.profile import parse_whole
from gpu_spawner.hub.errors import Refusal

GPU = "gpu"
GPU_MODEL = "gpu_model"
GPU_MEMORY = "gpu_memory"
GPU_MEANWHILE = "gpu_meanwhile"
DURATION = "duration"
# In the form only: the count and need that it was filled in with, where no node has them.
GPU_REMEMBERED = "gpu_remembered"
# In the form only, as query strings: what it was filled in with, and what it held when one of its
# offers was taken.
FORM_SHOWN = "form_shown"
FORM_CHOSEN = "form_chosen"
TEAM = "team"
PROFILE = "profile"  # KubeSpawner's own


GIB = 1024


def names_in(value: object) -> list[str]:
    """The option is one name or a list. An empty name is the form's "Any model"."""
    return [str(name) for name in (value if isinstance(value, list) else [value]) if name]


def asked_memory(value: object) -> int:
    """Parse the option `gpu_memory`, which is in GiB. 0 is any."""
    size = 0 if value in (None, "") else parse_whole(value)
    if size is None:
        raise Refusal(
            f'The option "{GPU_MEMORY}" must be a whole number of GB for each GPU, such as 40, '
            f"not {str(value)[:40]!r}."
        )
    return size


def as_options(need: GpuNeed) -> Json:
    """One model is given by its name alone, which is what a site's hooks expect."""
    models = need.models[0] if len(need.models) == 1 else list(need.models)
    options = {GPU_MODEL: models, GPU_MEMORY: need.memory // GIB}
    return {name: value for name, value in options.items() if value}
