"""Losses and accuracies, as JSON Lines and for TensorBoard."""

import json
from collections import Counter
from typing import Any

from icon_core.learner import LogEntry
from icon_pipeline.runs.store import Run


class Log:
    def __init__(self, run: Run, steps_done: int) -> None:
        """Drops what an interrupted task left behind, since that task is learned again."""
        self.path = run.log_path
        self.task = steps_done + 1
        self.entries: list[LogEntry] = []  # of the current task
        run.replace_log([entry for entry in run.log() if entry["task"] <= steps_done])

    def __call__(self, entry: LogEntry) -> None:
        self.entries.append({"task": self.task, **entry})
        with self.path.open("a") as file:
            file.write(json.dumps(self.entries[-1]) + "\n")

    def next_task(self) -> None:
        self.task, self.entries = self.task + 1, []


class Board:
    """Mirrors a run's log from its first line, so that a resumed or finished run is shown whole."""

    def __init__(self) -> None:
        self.writer: Any = None
        self.tasks_shown = 0
        self.positions: Counter[str] = Counter()

    def __call__(self, run: Run, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = run.path / "tensorboard"
        if self.writer is None:
            for old in folder.glob("events.out.tfevents.*"):
                old.unlink()
            self.writer = SummaryWriter(str(folder))
        for entry in run.log():
            if self.tasks_shown < entry["task"] <= steps_done:
                self._show(entry)
        self.tasks_shown = steps_done
        self.writer.flush()

    def _show(self, entry: LogEntry) -> None:
        stage = entry.get("stage", "log")
        self.positions[stage] += 1
        for name, value in entry.items():
            if isinstance(value, float):
                self.writer.add_scalar(f"{stage}/{name}", value, self.positions[stage])

    def close(self) -> None:
        if self.writer:
            self.writer.close()
