"""The settings reference, from the traits' own help. Run this module to rewrite the page."""

from inspect import cleandoc
from pathlib import Path

from gpu_spawner.hub.traits import GPUSpawnerTraits

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"
MARK = "<!-- Generated from the traits' help by `python -m tests.docs.traits`. -->\n"


def page():
    sections = [
        f"\n### `{name}`\n\nDefault: `{trait.default()!r}`\n\n{cleandoc(trait.help)}\n"
        for name, trait in GPUSpawnerTraits.class_own_traits(config=True).items()
    ]
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
