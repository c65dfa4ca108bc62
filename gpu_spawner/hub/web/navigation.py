"""What we add to the hub's own pages: the link to the GPU page, and our scripts."""

from jinja2 import BaseLoader, ChoiceLoader, DictLoader, PrefixLoader

from gpu_spawner.hub.templating import LOADER, TEMPLATES


def with_our_templates(site: BaseLoader) -> BaseLoader:
    """The site's templates, with ours added under the prefix `gpu-spawner/`.

    Every hub page extends `page.html`. Ours takes that name, adds to it, and extends whichever
    `page.html` the site had, which it finds as `site/page.html`.
    """
    ours = DictLoader({"page.html": LOADER.get_source(TEMPLATES, "page.html")[0]})
    return ChoiceLoader([ours, PrefixLoader({"site": site, "gpu-spawner": LOADER}), site])
