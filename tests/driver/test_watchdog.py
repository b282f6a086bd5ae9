import math

from cerebro.driver.watchdog import Watchdog
from cerebro.events import Hop, Share


def hop(trial=0, kind="train", share=None):
    return (Hop(f"1-{trial}", trial, kind, 0, 0, {}, share=share),)


def after_a_hop_of(seconds, timeout_s=None):
    watchdog = Watchdog(timeout_s)
    watchdog.sent(0, hop(), 0)
    watchdog.landed(0, seconds, seconds)
    return watchdog


def verdict_at(watchdog, now):
    assert watchdog.overdue(now - 1) == []
    (watch,) = watchdog.overdue(now)
    assert watchdog.answered(now) is None
    watch.stacks = dict.fromkeys(watch.stacks, "a stack")
    return watchdog.verdict(watchdog.answered(now))


def test_a_hop_that_takes_ten_times_the_longest_is_reported_once():
    watchdog = after_a_hop_of(30)
    watchdog.sent(1, hop(kind="validate"), 100)
    assert verdict_at(watchdog, 400) == "warn"
    assert (watchdog.next_alarm, watchdog.answered(10**6)) == (math.inf, None)


def test_quick_hops_and_first_hops_are_given_more():
    watchdog = after_a_hop_of(0.01)
    watchdog.sent(0, hop(trial=1), 100)
    assert watchdog.next_alarm == 120
    watchdog.landed(0, 101)
    watchdog.sent(0, hop(trial=2, kind="begin"), 100)
    watchdog.hurry()
    assert verdict_at(watchdog, 700) == "warn", "with nothing to go by, it is never cut"


def test_after_the_budget_an_overdue_hop_starts_again_with_more_patience():
    watchdog = after_a_hop_of(3)
    watchdog.sent(0, hop(kind="finish"), 100)
    assert verdict_at(watchdog, 130) == "warn"
    watchdog.hurry()
    (watch,) = watchdog.overdue(131)
    assert watchdog.verdict(watch) == "retry"
    watchdog.landed(0, 131)
    watchdog.sent(1, hop(kind="finish"), 200)
    assert verdict_at(watchdog, 320) == "retry"


def test_a_timeout_is_the_only_limit_and_waits_briefly_for_a_whole_teams_stacks():
    watchdog = after_a_hop_of(1, timeout_s=500)
    watchdog.hurry()
    for rank in range(2):
        watchdog.sent(rank, hop(share=Share("1-0", rank, 2, (rank,))), 100)
    assert watchdog.overdue(599) == []
    (watch,) = watchdog.overdue(600)
    watch.stacks[0] = "a stack"
    assert watchdog.answered(601) is None
    assert watchdog.verdict(watchdog.answered(watchdog.next_alarm)) == "fail"


def test_a_write_keeps_its_own_deadline_less_its_wait_for_the_write_before():
    watchdog = Watchdog(10)
    watchdog.sent(0, hop(trial=0), 0)
    watchdog.computed(0, held_up=2)
    watchdog.sent(0, hop(trial=1), 5)
    assert watchdog.next_alarm == 12
    watchdog.landed(0, 6, 1, writing=True)
    assert (watchdog.next_alarm, watchdog.find_watch(0).hop.trial) == (15, 1)


def test_a_group_has_the_timeout_of_each_member():
    watchdog = Watchdog(10)
    watchdog.sent(0, hop(0) + hop(1) + hop(2), 0)
    assert watchdog.next_alarm == 30


def test_a_hop_that_reports_steps_is_overdue_only_by_its_timeout():
    for timeout_s, alarm in [(None, 650), (500, 600)]:
        watchdog = after_a_hop_of(30, timeout_s)
        watchdog.sent(0, hop(), 100)
        watchdog.stepped("1-0", 350)
        assert watchdog.next_alarm == alarm
