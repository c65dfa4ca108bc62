"""The names of the spawn options, as they appear in `user_options` and in the form."""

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
