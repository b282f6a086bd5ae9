"""Errors as the user of a job is told them."""

from cerebro.credentials import hide_credentials
from cerebro.jobs.schema import KEYS
from cerebro.usercode.tracebacks import HEADER, condensed

_NOTES = {
    **{name: f'In a job, {name} is "{key}".' for name, key in KEYS.items()},
    "CSV(path": "In a job, the options of CSV are keys under [data]; predict has them as flags.",
    "Images(path": 'In a job, that is format = "images" under [data]; predict has --format.',
    "load_result(": "On the command line, `cerebro show` reads a search, and --estimator gives a "
    "model its builder.",
}


def explain_for_job(error: Exception | str) -> str:
    """The message with its traceback cut short, and a note on each of Python's names in it."""
    text = hide_credentials(str(error))
    before_traceback = text.partition(HEADER)[0]
    notes = [note for name, note in _NOTES.items() if name in before_traceback]
    return "\n".join([condensed(text), *notes])
