"""Losses and accuracies, as JSON Lines and for TensorBoard."""

import json
from pathlib import Path

from icon_pipeline.files import Json, write_file
from icon_pipeline.runs.store import Run


class Log:
    def __init__(self, run: Run, steps_done: int) -> None:
        """Drops what an interrupted task left behind, since that task is learned again."""
        self.path = run.log_path
        self.task = steps_done + 1
        self.entries: list[Json] = []  # of the current task
        write_file(self.path, "".join(json.dumps(e) + "\n" for e in run.log() if e["task"] <= steps_done))

    def __call__(self, entry: Json) -> None:
        self.entries.append({"task": self.task, **entry})
        with self.path.open("a") as file:
            file.write(json.dumps(self.entries[-1]) + "\n")

    def next_task(self) -> None:
        self.task, self.entries = self.task + 1, []


class Board:
    """Mirrors a run's log from its first line, so that a resumed or finished run is shown whole."""

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for old in folder.glob("events.out.tfevents.*"):
            old.unlink()
        self.writer = SummaryWriter(str(folder))
        self.positions: dict[str, int] = {}

    def show(self, entries: list[Json]) -> None:
        for entry in entries:
            stage = entry.get("stage", "log")
            self.positions[stage] = self.positions.get(stage, 0) + 1
            for name, value in entry.items():
                if isinstance(value, float):
                    self.writer.add_scalar(f"{stage}/{name}", value, self.positions[stage])
        self.writer.flush()
