"""A trial's state is numbered alike by every Python, so that its checkpoints outlast an upgrade."""

from cerebro.training.shared_objects import SharedObjects

seen, best, tries = [], {}, set()


def hook(logs):
    """Python 3.12 inlines the comprehension, so its bytecode names `tries` before `best`."""
    seen.append([tries.add(name) for name in logs])
    best.update(logs)


def test_a_functions_globals_are_in_the_order_of_their_names():
    def names(by_name):
        return [label.split('"')[1] for label, _ in SharedObjects([], [hook], by_name).cells]

    assert names(by_name=True) == ["best", "seen", "tries"]
    assert names(by_name=False)[0] == "seen"
