"""A pickle names each class and function by its module, so every name that a release pickled must still be found."""

import pickle
from pathlib import Path

from helpers import run_python

RELEASED = Path(__file__).parents[1] / "fixtures" / "pickled-names.txt"  # a line holds a module and its names


def pickled(module, name):
    strings = (pickle.SHORT_BINUNICODE + bytes([len(text)]) + text.encode() for text in (module, name))
    return pickle.PROTO + b"\4" + b"".join(strings) + pickle.STACK_GLOBAL + pickle.STOP


def test_every_name_in_released_pickles_is_found():
    rows = [line.split() for line in RELEASED.read_text(encoding="utf-8").splitlines()]
    assert len(rows) > 50
    for module, *names in rows:
        for name in names:
            assert pickle.loads(pickled(module, name)).__name__ == name.rpartition(".")[2]


def test_a_pickle_may_be_what_first_imports_nuvec():
    data = pickled("nuvec.transforms.compiling.compiled", "Compiled")
    assert run_python(f"import pickle; print(pickle.loads({data!r}).__name__)") == "Compiled\n"
