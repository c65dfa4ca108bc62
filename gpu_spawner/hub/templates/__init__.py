"""The templates of our pages, with their scripts."""

from jinja2 import Environment, PackageLoader

LOADER = PackageLoader("gpu_spawner.hub")
TEMPLATES = Environment(loader=LOADER, autoescape=True, trim_blocks=True)
