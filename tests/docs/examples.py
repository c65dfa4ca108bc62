"""The examples in the docs, and the reason for each that cannot be run against the demo."""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("serving/*.md")])

# Each pattern is searched for in "page: example".
NOT_RUN = {
    r": (make demo|gpu-spawner demo)": "it starts the demo, which the others are run against",
    r": (make (test|lint|soak|bench|lab|screenshots)|\.ci/run)": "it works on the project itself",
    r": (pre-commit|pip) install": "it changes the clone or the Python environment",
    r": (docker build|FROM )": "it builds an image; tests/soak/test_images.py follows our own",
    r"DEPLOYMENT|deployment/hub|jupyterhub/jupyterhub|gpu-hub": "it needs Zero to JupyterHub",
    r"^docs/upgrading.md": "it needs an old release; tests/soak/test_upgrade_guide.py follows it",
    r"GPU_SPAWNER_TEST_KUBECONFIG": "it needs a cluster with a real Kueue",
    r"docs/(history|notifications).md: .*example\.org": "it names a database or mail server",
    r"replay.md: .* sacct ": "it needs a Slurm cluster",
    r"webhook\.enabled=true|serving webhook": "the demo has no Services, and runs its own webhook",
    r"^docs/guides/train-overnight": "it is typed in a server; test_train_overnight.py follows it",
    r"queue-client.md: import asyncio": "its Job must end; tests/queue/test_client.py runs it",
}
# These are run, but may print something other than the page shows.
OUTPUT_DIFFERS = {
    r"monthly-report.md: gpu-spawner replay": "other nodes; tests/cli/test_usage.py compares it",
    r"reservations.md: gpu-spawner reserve": "it prints next Tuesday's date",
    r"history.md: gpu-spawner erase": "the count depends on the pages that ran before",
    r"controls.md: kubectl get events": "it names whoever made the change",
}
_NOT_EXAMPLES = ("text", "mermaid")


@dataclass(frozen=True)
class Example:
    """One command with the output that is shown for it, or a whole block of anything else."""

    page: str
    language: str
    text: str
    output: str = ""

    def __str__(self) -> str:
        return f"{self.page}: {self.text}"

    @property
    def file_name(self) -> str | None:
        named = re.match(r"# (\S+\.\w+)\n", self.text)
        return named and named[1]

    @property
    def pattern(self) -> str:
        """Its output, with single spaces. An ellipsis stands for any text."""
        return ".*".join(map(re.escape, " ".join(self.output.split()).split("…")))

    def is_in(self, patterns: dict[str, str]) -> bool:
        return any(re.search(pattern, str(self), re.DOTALL) for pattern in patterns)


@cache
def examples() -> list[Example]:
    return [example for page in PAGES for example in _examples_on(page)]


def _examples_on(path: Path) -> Iterator[Example]:
    page = str(path.relative_to(ROOT))
    for language, block in re.findall(r"```(\w*)\n(.*?)```", path.read_text(), re.DOTALL):
        if language == "sh":
            yield from (Example(page, "sh", command) for command in _commands(block))
        elif language == "console":
            for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, _, output = step.partition("\n")
                yield Example(page, "sh", command, output)
        elif language not in _NOT_EXAMPLES:
            yield Example(page, language, block)


def _commands(script: str) -> Iterator[str]:
    """A command ends at the first line where bash finds it complete."""
    command = ""
    for line in script.splitlines(keepends=True):
        if command or (line.strip() and not line.startswith("#")):
            command += line
        if command and not line.endswith("\\\n") and _is_complete(command):
            yield command
            command = ""
    assert not command, f"bash cannot read this: {command}"


def _is_complete(command: str) -> bool:
    parsed = subprocess.run(["bash", "-n"], input=command, text=True, capture_output=True)
    return not parsed.stderr
