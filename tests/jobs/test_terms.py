import pytest

from cerebro.errors import ConfigError
from cerebro.jobs.terms import explain_for_job
from cerebro.usercode.tracebacks import users_traceback


def test_a_message_keeps_its_words_and_gets_the_jobs_key_for_each_argument():
    said = "min_epochs is 3, above num_epochs (2)."
    assert explain_for_job(ConfigError(said)) == f'{said}\nIn a job, num_epochs is "search.epochs".'
    assert "keys under [data]" in explain_for_job(ConfigError('Pass CSV(path, decimal=".").'))
    assert explain_for_job(ConfigError("seed must be an integer.")) == "seed must be an integer."


def test_the_users_own_code_is_shown_and_gets_no_note():
    with pytest.raises(TypeError) as raised:
        len(num_epochs=3)
    text = explain_for_job(ConfigError(f"The builder failed:\n{users_traceback(raised.value)}"))
    assert "len(num_epochs=3)" in text
    assert "In a job" not in text
