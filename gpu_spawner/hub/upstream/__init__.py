"""Every use of the private parts of JupyterHub and KubeSpawner.

That means their underscore names, the hub's database records and session, its tornado settings,
its jinja environments and its application object. The tests in tests/hub/upstream fail by name
when a release changes something that these modules rely on.
"""
