"""The names of the spawn options, as they appear in `user_options` and in the form."""

GPU = "gpu"
GPU_MODEL = "gpu_model"
TEAM = "team"
PROFILE = "profile"  # KubeSpawner's own
