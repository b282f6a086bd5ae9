"""What a user can see of a result, as JSON."""

import json

from tests.compatibility import program


def outcome_of(result):
    scored = result.transform(program.table()[:10])
    fields = ("params", "status", "score", "history", "visits")
    outcome = {
        "trials": [{name: getattr(trial, name) for name in fields} for trial in result.trials],
        "best": result.best_trial.id,
        "outputs": scored["kind__output"].tolist(),
        "classes": scored["kind__class"].tolist(),
    }
    return json.loads(json.dumps(outcome))
