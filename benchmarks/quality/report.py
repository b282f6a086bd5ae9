"""Tables and a plot of regret: the reference's best accuracy, less the best seen so far."""

from collections import defaultdict

import numpy as np

NAMES = {
    "asha-model": "ASHA",
    "asha-tpe": 'ASHA, sampler="tpe"',
    "asha": 'ASHA, sampler="random"',
    "random": "Random search",
    "syne-tune": "Syne Tune, ASHA with CQR",
    "optuna-gp": "Optuna, GP with Hyperband",
    "optuna-tpe": "Optuna, TPE with Hyperband",
    "three-epochs": "3 epochs for all, then the best 3",
}


def regret(run, axis, at):
    """At each of these epochs or times. It is NaN before the first epoch ends."""
    times, accuracies = np.array(run["trace"]).T
    ended = np.arange(len(times)) + 1 if axis == "epochs" else times
    regrets = np.r_[np.nan, run["best"] - np.maximum.accumulate(accuracies)]
    return regrets[np.searchsorted(ended, at, "right")]


def summary(runs, axis, at):
    """The mean over tasks of the mean over seeds, and the standard error that the seeds leave."""
    by_task = defaultdict(list)
    for run in runs:
        by_task[run["task"]].append(regret(run, axis, at))
    means = np.array([np.mean(each, axis=0) for each in by_task.values()])
    variances = [np.var(each, axis=0, ddof=1) / len(each) for each in by_task.values()]
    return means.mean(axis=0), np.sqrt(np.sum(variances, axis=0)) / len(means)


def groups(runs, workers):
    found = {n: [r for r in runs if (r["contender"], r["workers"]) == (n, workers)] for n in NAMES}
    return {name: own for name, own in found.items() if own}


def horizon(runs):
    """A time by which hardly any run has spent its budget."""
    return int(np.percentile([run["trace"][-1][0] for run in runs], 5))


def print_tables(runs, budget):
    for workers in sorted({run["workers"] for run in runs}):
        end = horizon([run for run in runs if run["workers"] == workers])
        marks = {"epochs": [budget // 4, budget // 2, budget], "time": [end // 2, end]}
        heads = [f"{at} epochs" for at in marks["epochs"]] + [f"time {t}" for t in marks["time"]]
        print(f"\n{f'{workers} workers':36} runs", *(f"{head:>13}" for head in heads))
        for name, own in groups(runs, workers).items():
            cells = [c for a, at in marks.items() for c in zip(*summary(own, a, at), strict=True)]
            print(f"{NAMES[name]:36} {len(own):4}", *(f"{m:6.2f} ± {e:4.2f}" for m, e in cells))


def plot(runs, budget, path):
    from matplotlib.figure import Figure

    counts = sorted({run["workers"] for run in runs})
    panels = [("epochs", counts[0]), *(("time", workers) for workers in counts)]
    figure = Figure(figsize=(3.8 * len(panels), 4), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (axis, workers) in zip(all_axes, panels, strict=True):
        end = budget if axis == "epochs" else horizon([r for r in runs if r["workers"] == workers])
        at = np.linspace(end / 6, end, 50)
        for name, own in groups(runs, workers).items():
            (mean, error), number = summary(own, axis, at), list(NAMES).index(name)
            style = {"color": f"C{number}", "linestyle": "-" if number < 4 else "--"}
            axes.plot(at, mean, label=NAMES[name], **style)
            axes.fill_between(at, mean - error, mean + error, color=style["color"], alpha=0.08)
        label = "Epochs trained" if axis == "epochs" else "Time, in one worker's median epochs"
        axes.set(title=f"{workers} workers", xlabel=label)
        axes.grid(alpha=0.3)
    all_axes[0].set(ylabel="Regret, in points of accuracy", ylim=(-1, 14))
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=110)
