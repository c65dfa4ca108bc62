"""Past runs, put through the dispatcher's own pass in virtual time."""

from gpu_spawner.core.scheduling.replay.engine import replay
from gpu_spawner.core.scheduling.replay.records import Result, Run
from gpu_spawner.core.scheduling.replay.report import Figures, Report, report

__all__ = ["Figures", "Report", "Result", "Run", "replay", "report"]
