from rich.console import Console

from edge_rec.cli.study_progress import watcher
from edge_rec.cli.terminal import ABOVE_BAR
from edge_rec.study import steps
from edge_rec.study.progress import Tracker


def test_one_bar_shows_the_time_that_the_remaining_steps_take(tmp_path):
    tracker, plan = Tracker(tmp_path, watcher()), [steps.Train("a/dense"), steps.Compare("compare")]
    tracker.estimates = {"train dense": 7200, "compare": 600}
    tracker.follow(plan)
    for step, left in zip(plan, ("2.2 hours", "10 min"), strict=True):
        with (console := Console(width=80)).capture() as shown:
            console.print(ABOVE_BAR.get())
        assert "The whole study" in shown.get() and f"about {left} left" in shown.get()
        tracker.run(step, lambda _: None)
