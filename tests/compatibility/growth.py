"""Whether one listing of the API, as `surface` prints it, only adds to another."""

import ast
import re

_CALLABLE = re.compile(r"([\w. ]+)(\(.*\))")


def withdrawn(released, listed):
    """The released entries that a program could no longer rely on, and new demands on it."""
    old, new = _entries(released), _entries(listed)
    lost = [name for name, form in old.items() if name not in new or not _covers(new[name], form)]
    for name in new.keys() - old.keys():
        table = name.rpartition(".")[0]
        if name.startswith("job ") and "required" in new[name] and (not table or table in old):
            lost.append(name)
    return lost


def _entries(listing):
    """For each name, a signature, or the set of words that go with it."""
    entries, owner = {}, ""
    for line in listing.splitlines():
        if found := _CALLABLE.fullmatch(line):
            name, form = found[1], ast.parse(f"def f{found[2]}: pass").body[0].args
        elif ": " in line:
            name, form = line.partition(": ")[0], set(line.partition(": ")[2].split(", "))
        elif re.match(r"job |[A-Z]+ /", line):
            words = line.replace(",", "").split()
            name, form = " ".join(words[:2]), set(words[2:])
        else:
            name, form = line, set()
        owner = owner if line.startswith(" ") else name
        entries[owner + name.strip() if line.startswith(" ") else name] = form
    return entries


def _covers(new, old):
    if isinstance(old, set):
        return isinstance(new, set) and old - {"required"} <= new and "required" not in new - old
    if isinstance(new, set) or (old.kwarg and not new.kwarg) or (old.vararg and not new.vararg):
        return False
    before, now = _defaults(old), _defaults(new)
    in_place = [a.arg for a in new.args[: len(old.args)]] == [a.arg for a in old.args]
    kept = all(name in now and default in (None, now[name]) for name, default in before.items())
    return in_place and kept and None not in (now[name] for name in now.keys() - before.keys())


def _defaults(signature):
    """Each parameter's default as text; None if it has none."""
    lacking = [None] * (len(signature.args) - len(signature.defaults))
    names = [argument.arg for argument in (*signature.args, *signature.kwonlyargs)]
    defaults = [*lacking, *signature.defaults, *signature.kw_defaults]
    return {n: d and ast.unparse(d) for n, d in zip(names, defaults, strict=True)}
