"""Pool records, each with only what a test has reason to vary."""

from dataclasses import replace

from gpu_spawner.core.model.cluster import INSTANCE_TYPE, Machine, Pool
from gpu_spawner.core.scaling.pool_nodes import populate
from tests.support.records import node


def pool(name="pool", *, maximum=4, replicas=0, gpus=0, cpu=8, taints=(), **fields):
    """Its instance type is its name. With `replicas` of None, an autoscaler resizes it."""
    labels = {INSTANCE_TYPE: name}
    shape = node(name, gpus=gpus, cpu=cpu, labels=labels, taints=taints)
    return Pool(f"MachineSet/machines/{name}", name, shape, maximum, replicas, labels, **fields)


def node_of(of, name, **fields):
    return replace(of.shape, name=name, **fields)


def with_nodes(of, *nodes, booting=(), machines=True):
    """The pool with these nodes. `booting` maps machines that have no node to their creation."""
    found = [Machine("machines", f"m-{n.name}", of.key, n.name, n.created) for n in nodes]
    found += [Machine("machines", name, of.key, "", at) for name, at in dict(booting).items()]
    return populate([of], nodes, found if machines else [])[0]


def resized(of, resize):
    return replace(of, replicas=resize.additions.replicas, additions=resize.additions)
