"""Taking credentials out of text before it is stored, returned or logged.

Cerebro's errors, its log, the journal's failures, stored jobs and all JSON pass through here.
"""

import logging
import re
from typing import Any

_PASSWORD = r'(?! )(?:(?!://)[^@\n])*@(?:[^\s@/"]*@)*'  # it may hold a "/", a space or an "@"
_PORT = r"""\d+[\s/?;,'")\]]"""
_VALUE = r"""(?!\.\.\.)(?:"[^"\n]*"|'[^'\n]*'|[^\s&;'"]+)"""
_SECRET_IN_URI = r"key|key_?id|token|sig|signature|credentials?|auth|authorization|pwd|pass"
_SECRET_ANYWHERE = (
    r"secret|passwo?r?d|(?:access|account|api|private|secret)[._-]?key(?:\.[\w.-]{1,200})?"
    r"""|\.token|(?:access|auth|sas|session)[_-]?token|\btoken(?==["'])"""
)

# Each pattern's first group stays, and the rest of its match is hidden.
_FORMS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        (rf"(\bs3a?:/+)[^\s/:]+:{_PASSWORD}", r"\1...@"),  # s3://key:secret@bucket
        (rf"(\w:/+)[^\s/:\[]*:(?!{_PORT}){_PASSWORD}", r"\1...@"),  # any://user:password@host
        # A database's password may start with digits, since its path never holds an "@".
        (r"(\b(?:postgres|mysql|mssql|mariadb)[\w+]*://)[^\s/:]*:[^\s@]*@", r"\1...@"),
        (r"(\bhttps?://)[^\s/?\"']+@", r"\1...@"),  # https://token@host
        (r"""(\bsc:/[^\s;:]*(?::\w*/?)?;)[^\s'"\]]+""", r"\1..."),  # Spark Connect's headers
        (rf"([?&;][\w.-]*(?:{_SECRET_IN_URI})=){_VALUE}", r"\1..."),  # ?sig=value
        (rf"((?:{_SECRET_ANYWHERE})=){_VALUE}", r"\1..."),  # fs.s3a.secret.key=value
        (rf"""((?:{_SECRET_ANYWHERE})["']: ?["'])[^"'\n]+""", r"\1..."),  # {"password": "value"}
        (r"""(\bauthorization["']?: ?["']?(?:basic|bearer) )[^\s"']+""", r"\1..."),
    ]
]


def hide_credentials(value: Any) -> Any:
    """Return a text with "..." for each credential in it, or a dict or list of such texts."""
    if isinstance(value, dict):
        return {key: hide_credentials(item) for key, item in value.items()}
    if isinstance(value, list):
        return [hide_credentials(item) for item in value]
    if isinstance(value, str) and any(mark in value for mark in "@=;:"):
        for pattern, replacement in _FORMS:
            value = pattern.sub(replacement, value)
    return value


def has_credentials(value: Any) -> bool:
    """Whether `hide_credentials` would change it."""
    return bool(hide_credentials(value) != value)


def _hide_in_record(record: logging.LogRecord) -> bool:
    if has_credentials(record.getMessage()):
        record.msg, record.args = hide_credentials(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = hide_credentials(logging.Formatter().formatException(record.exc_info))
    return True


logging.getLogger("cerebro").addFilter(_hide_in_record)
