# Values for Zero to JupyterHub's chart, beside ours in the namespace gpu-spawner.
# Set hub.image.name and hub.image.tag to your build of hub.Dockerfile.
hub:
  extraEnv:
    GPU_SPAWNER_NAMESPACE: gpu-spawner
  extraConfig:
    gpu-spawner: |
      import gpu_spawner.hub

      gpu_spawner.hub.configure(c, dispatcher=False)
