"""A few steps of one trial, where a debugger can reach them."""

from typing import Any

from cerebro.events import Logs
from cerebro.space.locating import locate
from cerebro.training import frameworks
from cerebro.training.replay import take_few_steps
from cerebro.training.spec import SearchSpec
from cerebro.tune.definition import SearchDefinition
from cerebro.tune.rehearsal.stage import draw_first_trials, set_stage


def debug(search: SearchDefinition, data: Any, params: dict[str, Any]) -> Logs:
    request, code = search.request, search.code
    locate(code.space, params, code.space.random_point(0, 0))  # before a table is prepared
    with set_stage(search, data, None) as stage:
        (first,) = draw_first_trials(search, stage.layout, 1)
        spec = SearchSpec(
            code.copy,
            request.settings,
            stage.layout,
            request.limits.num_epochs,
            frameworks.find_used(code),
            datasets=stage.datasets,
        )
        return take_few_steps(spec, stage.store, locate(code.space, params, first.point))
