# Zero to JupyterHub's hub, with gpu-spawner. CI does not build this image. From the repository's
# root, with the hub image that your version of that chart uses:
#
#   docker build -f deploy/hub.Dockerfile --build-arg BASE=IMAGE -t REGISTRY/gpu-hub:0.1.0 .
ARG BASE
FROM ${BASE}

USER root
RUN --mount=target=/src,readwrite pip install --no-cache-dir /src
COPY jupyterhub_config.d/ /usr/local/etc/jupyterhub/jupyterhub_config.d/
USER 1000
