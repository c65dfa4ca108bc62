"""Flavors: the GPU models that a workload could start on, and the labels that hold it to one."""
