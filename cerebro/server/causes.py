"""The cause of a trial's failure in one line, out of its whole traceback."""

import re

from cerebro.credentials import hide_credentials
from cerebro.usercode.tracebacks import HEADER

_MOST_LETTERS = 300
_FRAME = re.compile(r'^( +)File ".*", line \d+.*\n?(?:\1 +.*\n?)*', re.MULTILINE)
# What Keras and TensorFlow put before and after the cause.
_WRAPPING = re.compile(
    r"tensorflow\.python\.framework\.errors_impl\."
    r"|Exception encountered when calling .*"
    r"|\{\{function_node \S*\}\}"
    r"|\w+: in user code:"
    r"|Graph execution error:"
    r"|Detected at node (?s:.*?)\(most recent call last\):"
    r"|(?:\n\t \[\[.*|\[\[\{\{node .*)\]\](?: \[Op:.*\])?"
    r"|(?:Call a|A)rguments received by (?s:.*)"
)


def extract_cause(failure: str) -> str:
    """The last error's type and message, after whatever Cerebro said before the traceback."""
    lead, _, traceback = hide_credentials(failure).partition(HEADER)
    error = _WRAPPING.sub("", _FRAME.sub("", lead + traceback.rpartition(HEADER)[2]))
    line = " ".join(error.split())
    return line if len(line) <= _MOST_LETTERS else f"{line[:_MOST_LETTERS]}…"
