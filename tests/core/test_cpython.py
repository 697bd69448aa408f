"""What nuvec assumes about the interpreter is true of this one, and stands in one module."""

import ctypes
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import run_python

import nuvec
from nuvec._core.base import cpython


def word(instance, offset, kind=ctypes.c_ssize_t):
    return kind.from_address(id(instance) + offset).value


def test_the_offsets_find_what_numpy_reports():
    array = np.empty((5, 6, 7), np.int16)[1:, ::2]
    assert word(array, cpython.CLASS) == id(np.ndarray)
    assert word(array, cpython.ARRAY_DATA) == array.ctypes.data
    assert word(array, cpython.ARRAY_RANK, ctypes.c_int) == 3
    assert word(array, cpython.ARRAY_DTYPE) == id(array.dtype) and word(array.dtype, cpython.DTYPE_ITEMSIZE) == 2
    for offset, wanted in ((cpython.ARRAY_EXTENTS, array.shape), (cpython.ARRAY_STRIDES, array.strides)):
        assert tuple((ctypes.c_ssize_t * 3).from_address(word(array, offset))) == wanted


def test_each_holder_counts_once():
    items = [np.zeros(1)]
    in_memory = ctypes.c_ssize_t.from_address(id(items[0]) + cpython.REFERENCE_COUNT)
    counts = [cpython.item_references(items, 0), in_memory.value]
    holder = SimpleNamespace(array=items[0])
    counts += [cpython.item_references(items, 0), cpython.attribute_references(holder, "array"), in_memory.value]
    assert counts == [1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("pretence", "named"),
    [
        ("sys.implementation.name = 'pypy'", "pypy"),
        ("sys.maxsize = 2**31 - 1", "32-bit Python"),
        ("sys.version_info = (3, 99, 0)", "Python 3.99"),
        ("numpy.__version__ = '3.0.0'", "NumPy 3.0.0"),
    ],
)
def test_another_interpreter_is_refused_at_import(pretence, named):
    source = f"import sys, numpy\n{pretence}\ntry:\n    import nuvec\nexcept ImportError as error:\n    print(error)"
    said = run_python(source)
    assert said.startswith(f"nuvec cannot run on {named},") and "with the GIL" in said


def test_no_other_module_reads_counts_or_layouts():
    reads = re.compile(r"getrefcount|__basicsize__|from_address\(id\(|_ARRAY_API\b")
    files = Path(nuvec.__file__).parent.rglob("*.py")
    assert [file.name for file in files if reads.search(file.read_text(encoding="utf-8"))] == ["cpython.py"]
