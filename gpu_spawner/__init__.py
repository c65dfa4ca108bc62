"""GPU capacity checks, a queue and team quotas for JupyterHub and KServe."""
