"""Drop-in config for gpu-spawner. Every setting here is optional; docs/settings.md lists them."""

import gpu_spawner.hub

# The most GPUs that a user may choose: a number, "autodetect" or "hidden".
# c.GPUSpawner.gpu_setting = "autodetect"

# The variables that a profile stored by Open Data Hub may set.
# c.GPUSpawner.stored_env_allowed = ["AWS_*"]

# Where the Helm chart runs the dispatcher, pass dispatcher=False, here or in a later call.
gpu_spawner.hub.configure(c)
