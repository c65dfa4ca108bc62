"""Small manifests, each with only what a test has reason to vary."""

GPU = "nvidia.com/gpu"
GPU_TAINT = {"key": GPU, "effect": "NoSchedule"}
RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"},
    "handler": "nvidia",
}
ALLOW_ANYTHING = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}


def pod_spec(gpus=0, cpu="100m", memory="64Mi", **fields):
    amounts = {"cpu": cpu, "memory": memory} | ({GPU: gpus} if gpus else {})
    container = {"name": "main", "image": "busybox", "resources": {"limits": amounts}}
    return {"containers": [container], **fields}


def pod(name, gpus=0, **fields):
    spec = pod_spec(gpus, **fields)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def job(name, gpus=0, parallelism=1, completions=None, **fields):
    spec = {
        "parallelism": parallelism,
        "completions": completions or parallelism,
        "backoffLimit": 0,
        "template": {"spec": pod_spec(gpus, restartPolicy="Never", **fields)},
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def deployment(name, gpus=0, replicas=1, **fields):
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": {"app": name}},
        "template": {"metadata": {"labels": {"app": name}}, "spec": pod_spec(gpus, **fields)},
    }
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def wrapper(name, *objects, gpus=1, team=None, annotations=None, **spec):
    """With no objects, it wraps one pod of the same name."""
    items = [{"generictemplate": one} for one in objects or [pod(name, gpus)]]
    return {
        "apiVersion": "mcad.ibm.com/v1beta1",
        "kind": "AppWrapper",
        "metadata": {
            "name": name,
            "labels": {"teams": team} if team else {},
            "annotations": annotations or {},
        },
        "spec": {"resources": {"GenericItems": items}, **spec},
    }


def subtree(name, children, parent=None, hard=(), tree="teams"):
    """`children` maps each quota node to its GPUs, or to a map of amounts."""
    listed = [
        {
            "name": child,
            "quotas": {
                "hardLimit": child in hard,
                "requests": amounts if isinstance(amounts, dict) else {GPU: amounts},
            },
        }
        for child, amounts in children.items()
    ]
    return {
        "apiVersion": "ibm.com/v1",
        "kind": "QuotaSubtree",
        "metadata": {"name": name, "labels": {"tree": tree}},
        "spec": {"children": listed} | ({"parent": parent} if parent else {}),
    }


def quota(total, teams, hard=()):
    """A root and the teams below it."""
    return [subtree("root", {"root": total}), subtree("teams", teams, "root", hard)]


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def settings(**values):
    return config_map("gpu-spawner", **values)


def model(name, memory_mib=16384):
    """The labels of a node with this model of GPU."""
    return {"nvidia.com/gpu.product": name, "nvidia.com/gpu.memory": str(memory_mib)}
