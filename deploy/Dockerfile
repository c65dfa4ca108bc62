# The dispatcher and the webhook. CI does not build this image. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t REGISTRY/gpu-spawner:0.1.0 .
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
COPY . /src
RUN python -m venv /opt/gpu-spawner && /opt/gpu-spawner/bin/pip install --no-cache-dir /src

FROM ${BASE}
COPY --from=build /opt/gpu-spawner /opt/gpu-spawner
ENV PATH=/opt/gpu-spawner/bin:$PATH
# A number, so that the kubelet can tell that it is not root.
USER 65532:65532
ENTRYPOINT ["gpu-spawner"]
