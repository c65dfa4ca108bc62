"""This folder goes on a GPU pod's PYTHONPATH, so it must hold nothing but `sitecustomize`."""
