"""A stand-in for the kubelet of every node.

It reports bound pods as running. A notebook pod's command really runs, as a local process with no
isolation; no other pod runs anything.
"""

from gpu_spawner.demo.kubelet.sync import Kubelet

__all__ = ["Kubelet"]
