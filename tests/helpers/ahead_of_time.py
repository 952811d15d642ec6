"""Tuning ahead of time, within the test's own process."""

import torch

from eigh_autotune.measure.trials import Bench
from eigh_autotune.problem import Problem
from eigh_autotune.tuning import offline

PROBLEM = Problem(torch.device("cpu"), torch.float32, 8, 12)


class Local(Bench):
    """Spares a test the seconds that a worker takes to start."""

    seconds_lost = 0.0

    def __init__(self, interrupt_at=None):
        super().__init__()
        self.timed, self.interrupt_at = [], interrupt_at

    def prepare(self, device):
        pass

    def time(self, problem, solver, limit):
        if solver.name == self.interrupt_at:
            raise KeyboardInterrupt
        self.timed.append(solver)
        return super().time(problem, solver, limit)


def tune(folder, bench, problems=(PROBLEM,), budget=60.0, **options):
    return list(offline.tune_all(problems, lambda _: budget, folder, bench, **options))
