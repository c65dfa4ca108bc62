"""The JupyterHub side."""
