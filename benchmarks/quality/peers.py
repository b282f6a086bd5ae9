"""Other libraries' searchers. Each trial stays on one worker, which holds all the data."""

import heapq
import warnings
from datetime import datetime
from functools import partial
from itertools import count

import numpy as np

from benchmarks.quality.tables import EPOCHS, make_space
from cerebro.space.tree import Space


def trace(make, task, workers, budget, seed):
    """`make(ranges, budget, seed)` gives trials, each as its parameters and a function to tell.

    That takes an epoch's number and accuracy, and returns whether the trial goes on. A trial that
    was paused comes with the epochs that it has had.
    """
    trials, order, running, found = make(task.ranges, budget, seed), count(), [], []

    def start(now, params, tell, done=0):
        heapq.heappush(running, (now + task.duration(params), next(order), params, tell, done + 1))

    for _ in range(workers):
        start(0, *next(trials))
    while running and len(found) < budget:
        now, _, params, tell, epoch = heapq.heappop(running)
        found.append((now, task.accuracy(params, epoch)))
        if tell(epoch, found[-1][1]):
            start(now, params, tell, epoch)
        elif trial := next(trials, None):
            start(now, *trial)
    return found


def three_epochs_then_best_three(ranges, budget, seed):
    space, scores = Space(make_space(ranges)), {}
    points = [space.random_point(seed, n) for n in range((budget - 3 * (EPOCHS - 3)) // 3)]

    def note(number, epoch, accuracy):
        scores[number] = accuracy if epoch == 3 else -np.inf
        return epoch < 3

    for number, point in enumerate(points):
        yield space.params(point), partial(note, number)
    for number in sorted(scores, key=scores.get)[-3:]:
        yield space.params(points[number]), lambda epoch, _: epoch < EPOCHS, 3


def optuna_with_hyperband(sampler, ranges, budget, seed):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    study = optuna.create_study(
        study_name=str(seed),  # which decides each trial's bracket
        direction="maximize",
        sampler=getattr(optuna.samplers, sampler)(seed=seed),
        pruner=optuna.pruners.HyperbandPruner(1, EPOCHS, 3),
    )

    def tell(trial, epoch, accuracy):
        trial.report(accuracy, epoch)
        if epoch == EPOCHS:
            study.tell(trial, accuracy)
        elif trial.should_prune():
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            return True
        return False

    while trial := study.ask():
        params = {
            name: (trial.suggest_int if step else trial.suggest_float)(name, low, high, log=log)
            for name, (low, high, step, log) in ranges.items()
        }
        yield params, partial(tell, trial)


def syne_tune(ranges, budget, seed):
    from syne_tune import config_space as cs
    from syne_tune.backend.trial_status import Trial
    from syne_tune.optimizer.baselines import ASHACQR

    warnings.simplefilter("ignore")
    np.random.seed(seed)
    kinds = [[cs.uniform, cs.loguniform], [cs.randint, cs.lograndint]]
    space = {name: kinds[bool(q)][log](low, high) for name, (low, high, q, log) in ranges.items()}
    scheduler = ASHACQR(space, "error", "epoch", EPOCHS, random_seed=seed)

    def tell(trial, epoch, accuracy):
        result = {"error": 100 - accuracy, "epoch": epoch}
        return scheduler.on_trial_result(trial, result) == "CONTINUE"

    for number in count():
        trial = Trial(number, scheduler.suggest().config, datetime.now())
        scheduler.on_trial_add(trial)
        yield trial.config, partial(tell, trial)


CONTENDERS = {
    "three-epochs": partial(trace, three_epochs_then_best_three),
    "optuna-tpe": partial(trace, partial(optuna_with_hyperband, "TPESampler")),
    "optuna-gp": partial(trace, partial(optuna_with_hyperband, "GPSampler")),
    "syne-tune": partial(trace, syne_tune),
}
