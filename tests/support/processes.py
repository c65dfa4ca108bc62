"""Find the processes that a test is responsible for."""

from pathlib import Path

import psutil


def working_in(directory: Path) -> list[psutil.Process]:
    """Live processes whose working directory is under `directory`, whoever their parent is."""
    return [
        process
        for process in psutil.process_iter(["cwd"])
        if process.info["cwd"] and Path(process.info["cwd"]).is_relative_to(directory)
    ]
