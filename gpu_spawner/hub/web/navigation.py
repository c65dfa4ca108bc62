"""The link to the GPU page in the hub's navigation bar."""

from jinja2 import BaseLoader, ChoiceLoader, DictLoader, PrefixLoader

from gpu_spawner.hub.templating import LOADER, TEMPLATES


def with_our_templates(site: BaseLoader) -> BaseLoader:
    """The site's templates, with ours added under the prefix `gpu-spawner/`.

    Every hub page extends `page.html`. Ours takes that name, adds the link, and extends whichever
    `page.html` the site had, which it finds as `site/page.html`.
    """
    with_link = DictLoader({"page.html": LOADER.get_source(TEMPLATES, "nav.html")[0]})
    return ChoiceLoader([with_link, PrefixLoader({"site": site, "gpu-spawner": LOADER}), site])
