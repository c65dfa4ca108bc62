"""Flavors: the GPU models and sources that a workload could start on, and what holds it to one."""
