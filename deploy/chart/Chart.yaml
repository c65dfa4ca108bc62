apiVersion: v2
name: gpu-spawner
description: A GPU queue with team quotas, for JupyterHub, batch work and model servers
type: application
version: 0.1.0
appVersion: 0.1.0
# ValidatingAdmissionPolicy, scheduling gates and webhook match conditions are stable from here.
kubeVersion: ">=1.30.0-0"
