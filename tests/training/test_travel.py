"""All that a trial reaches moves from one build to another, or is refused by its name."""

import functools
import itertools
import logging
import random
import threading
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from cerebro.errors import ConfigError
from cerebro.training.travel.state import TravellingState


class Slotted:
    __slots__ = ("count", "late")

    def __init__(self):
        self.count = 0


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def containers():
    own = SimpleNamespace(d={"a": 0, "b": 0}, q=deque(maxlen=2), s={0}, c=Counter())
    own.o, own.lists, own.alias = OrderedDict(x=1, y=2), defaultdict(list), own.d

    def step():
        own.d["a"] += 1
        own.d.pop("b", None)
        own.q.append(own.d["a"])
        own.s ^= {0, own.d["a"]}
        own.c.update(own.q)
        own.o.move_to_end(next(iter(own.o)))
        own.lists[len(own.q)].append(own.alias["a"])
        return repr([own.d, own.q, sorted(own.s), own.c, own.o, own.lists])

    return step


def generators():
    python, modern, legacy = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)
    pair, choose = (modern, 1), python.choice
    scaled = functools.partial(lambda rng, by: rng.rand() * by, legacy, by=2)
    return lambda: (python.random(), choose(range(99)), modern.random(), pair[0].random(), scaled())


def iterators():
    following, turns = itertools.count().__next__, itertools.cycle([[], []])

    def step(calls=itertools.count()):  # noqa: B008
        turn = next(turns)
        turn.append(following())
        return next(calls), list(turn)

    return step


def arrays():
    table, large = np.zeros((2, 3)), [np.ones(9000)]
    row, frame = table[0], pd.DataFrame({"x": [0.0, 1.0]})

    def step():
        row[:] += 1
        large[0] = large[0] * 2
        frame.loc[0, "x"] += 1
        frame[f"c{table[0, 0]}"] = 1
        return table.sum(), large[0].sum(), frame.sum().to_dict()

    return step


def late_closures():
    total, hooks = 0, []

    def step():
        own = len(hooks)

        def hook():
            nonlocal total, own
            own += 1
            total += own
            return hook

        hooks.append(hook)
        return [each() is each for each in hooks], total

    return step


def late_objects():
    slotted, part, by_id = Slotted(), Plain(), {}
    weak = weakref.WeakKeyDictionary()

    def step():
        slotted.count += 1
        slotted.late = Plain(before=getattr(slotted, "late", None), owner=weakref.ref(part))
        by_id[id(part)] = by_id.get(id(part), 0) + 1
        weak[part] = weak.get(part, 0) + 2
        part.__class__ = type("Other", (Plain,), {"count": slotted.count})
        return part.count, slotted.late.owner() is part, by_id[id(part)], weak[part]

    return step


def a_module():
    space = {"__name__": "a_script"}
    source = """
calls, seen = 0, []
class Tally:
    total = 0
def step():
    global calls, last
    calls += 1
    seen.append(last if seen else None)
    Tally.total += calls
    last = Tally.total
    return calls, list(seen)
"""
    exec(source, space)
    return space["step"]


def a_figure():
    from matplotlib.figure import Figure

    axes = Figure().subplots()

    def step():
        axes.plot([len(axes.lines)])
        return [(line.get_color(), *line.get_ydata()) for line in axes.lines]

    return step


def unpicklables_that_stay():
    lock, log, counts = threading.Lock(), logging.getLogger("travel"), [0]

    def step():
        with lock:
            log.debug("a step")
            counts.append(lock)
        return len(counts), counts[-1] is counts[1]

    return step


BUILDS = [
    *(containers, generators, iterators, arrays, late_closures),
    *(late_objects, a_module, a_figure, unpicklables_that_stay),
]


@pytest.mark.parametrize("build", BUILDS)
def test_steps_taken_in_turn_by_three_builds_equal_those_of_one(build):
    plain = build()
    workers = [(step, TravellingState({"step": step})) for step in (build(), build(), build())]
    saved = workers[0][1].save()
    for number in (0, 1, 0, 0, 2, 1, 2):
        step, state = workers[number]
        state.load(*saved)
        assert step() == plain()
        saved = state.save()


@pytest.mark.parametrize("build", BUILDS)
def test_a_state_goes_back_to_an_earlier_one_and_to_its_build(build):
    step = build()
    state = TravellingState({"step": step})
    first, saved, second = step(), state.save(), step()
    state.load(*saved)
    assert step() == second
    state.revert()
    assert step() == first


def test_what_has_not_changed_is_not_saved():
    held = Plain(table=np.ones(99_999), words=list(map(str, range(9999))), steps=0)
    held.frame, held.rng = (
        pd.DataFrame({"x": range(9999), "y": held.words}),
        np.random.default_rng(0),
    )
    state = TravellingState({"held": held})
    held.steps, held.same = 1, held.table
    content, large = state.save()
    assert (len(content) < 200, large) == (True, [])


def test_a_child_takes_only_the_first_roots_and_keeps_what_its_parent_left_alone():
    def build(rate):
        roots = {"model": Plain(rate=rate, steps=0), "callback": Plain(waited=0)}
        return *roots.values(), TravellingState(roots)

    model, callback, parent = build(0.1)
    model.steps = callback.waited = 5
    model, callback, child = build(0.2)
    child.load(*parent.save(), until="model")
    assert (model.rate, model.steps, callback.waited) == (0.2, 5, 0)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda held: setattr(held, "lock", threading.Lock()), "held.lock"),
        (lambda held: next(held.batches), "held.batches"),
        (lambda held: held.file.write("row"), "held.file"),
        (lambda held: setattr(next(iter(held.parts)), "count", 1), "held.parts.{}"),
    ],
)
def test_what_has_changed_and_cannot_travel_is_named(change, name, tmp_path):
    with (tmp_path / "rows").open("w") as file, (tmp_path / "log").open("a") as log:
        held = Plain(batches=(n for n in range(9)), file=file, log=log, parts={Plain()})
        state = TravellingState({"held": held})
        log.write("appending needs no state")
        state.save()
        change(held)
        with pytest.raises(ConfigError, match=f"but {name} cannot travel"):
            state.save()


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return self.file.touch, ()


def test_content_that_is_not_trusted_gives_its_data_and_runs_no_code(tmp_path):
    held, other = Plain(), Plain()
    state, reader = TravellingState({"held": held}), TravellingState({"held": other})
    held.data, held.hook, held.late = {"seen": deque([np.ones(2)])}, print, lambda: 1
    reader.load(*state.save(), trusted=False)
    assert other.data["seen"][0].tolist() == [1, 1]
    with pytest.raises(ConfigError, match="runs no code from a store"):
        other.late()
    held.trap = Trap(tmp_path / "ran")
    with pytest.raises(ConfigError, match="runs no code from a store"):
        reader.load(*state.save(), trusted=False)
    assert not (tmp_path / "ran").exists()
