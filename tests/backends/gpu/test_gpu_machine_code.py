"""Kernels compile for sm_80 and sm_90, with no arithmetic but that of their source. None of this needs a GPU."""

import os
import pickle
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
from helpers import run_python

import nuvec as nv
from gpu.shapes import EDGES, FULL_SIZE, INTEGER_PRODUCTS, arguments
from gpu.table_cases import IS_EXHAUSTIVE, PIECES, cases
from gpu.targets import GPU, is_hardware, needs_extra
from nuvec._backends.cuda import toolchain
from nuvec._backends.cuda.kernels import builder
from nuvec._backends.cuda.schedule import Schedule
from nuvec._compiler.planner import make_plan
from nuvec._core.graph.node import Type
from nuvec._core.graph.tape import trace
from nuvec._frontend.arrays.array import wrap

pytestmark = [needs_extra, pytest.mark.skipif(not is_hardware(), reason="the simulator cannot compile")]

CAPABILITIES = [(8, 0), (9, 0)]
_checked = set()


def sources(f, arrays):
    types = [Type(x.shape, x.dtype, GPU) for x in arrays]
    with nv.stream(GPU):
        tape = trace("test", types, lambda nodes: [y._read() for y in nv.tree.leaves(f(*map(wrap, nodes)))]).tape
    return [call.source for call in Schedule(make_plan(tape)).calls]


def disassembled(cubin, folder):
    """Each kernel's opcodes, by its name."""
    wheel = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
    nvdisasm = shutil.which("nvdisasm", path=f"{wheel}{os.pathsep}{os.environ['PATH']}")
    if nvdisasm is None:
        pytest.skip("the kernels compile; reading their machine code needs the test-cuda extra")
    (folder / "all.cubin").write_bytes(cubin)
    text = subprocess.run(
        [nvdisasm, "-c", "-ndf", folder / "all.cubin"], capture_output=True, text=True, check=True
    ).stdout
    _, *parts = re.split(r"^\.text\.(\S+):$", text, flags=re.MULTILINE)
    opcode = re.compile(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)")
    return {name: opcode.findall(code) for name, code in zip(parts[::2], parts[1::2], strict=True)}


def check_arithmetic(source, ptx, opcodes):
    """Division, roots and remainders are exactly rounded, and the assembler builds them from fmas."""
    code = [instr for part in source.parts for instr in part.code]
    ops = {instr.op for instr in code}
    fmas = [opcode for opcode in opcodes if opcode.startswith(("FFMA", "DFMA"))]
    assert opcodes and ".ftz" not in ptx.replace("approx.ftz", "")
    if all(instr.dtype != nv.float64 for instr in code):
        assert not [opcode for opcode in opcodes if re.match(r"D(ADD|MUL|FMA|SETP|MNMX)|.*\.F64", opcode)], source.key
    if "rem" not in ops:
        # Only a product or sum without a rounding mode may be contracted by the assembler.
        uncounted = re.sub(r"add\.f64\s+(%\w+), \1, 0d3FF0{13};", "", ptx)  # NVVM may count a loop's steps in a float
        assert not re.findall(r"\b(?:mul|add|sub|mad)\.f\d\d|\.approx|\.full", uncounted), source.key
        assert "fma" in ops or "fma." not in ptx, source.key
    if not ops & {"div", "sqrt", "rem"} and ("loop" not in ops or "fma." not in ptx):
        assert len(fmas) <= ptx.count("fma."), source.key


def check_all(wanted, folder):
    named = {
        f"kernel_{number}": source for number, source in enumerate(dict.fromkeys(wanted)) if source not in _checked
    }
    texts = {name: toolchain.ptx(source, CAPABILITIES[-1]).replace(source.name, name) for name, source in named.items()}
    floating = [name for name in named if re.search(r"\.f(32|64)", texts[name])]
    whole = [texts[name] for name in named if name not in floating]
    for capability in CAPABILITIES:
        assert not whole or toolchain.assemble(whole, capability).startswith(b"\x7fELF")
        if floating:
            opcodes = disassembled(toolchain.assemble([texts[name] for name in floating], capability), folder)
            for name in floating:
                check_arithmetic(named[name], texts[name], opcodes[name])
    _checked.update(named.values())


@pytest.mark.parametrize("piece", PIECES)
def test_the_op_table(piece, tmp_path):
    pairs = cases(piece, large=IS_EXHAUSTIVE, edges=IS_EXHAUSTIVE)
    wanted = [source for row, args in pairs if row.is_traceable for source in sources(row.function, args)]
    assert wanted or IS_EXHAUSTIVE
    check_all(wanted, tmp_path)


@pytest.mark.parametrize("forms", [EDGES, FULL_SIZE], ids=["edges", "full size"])
def test_every_form_of_kernel(forms, tmp_path):
    check_all([source for f, *form in forms.values() for source in sources(f, arguments(*form))], tmp_path)


def test_integer_products(tmp_path):
    check_all([s for dtype, f, shapes in INTEGER_PRODUCTS for s in sources(f, arguments(shapes, dtype))], tmp_path)


def test_indices_of_64_bits(tmp_path):
    forms = [
        EDGES[name]
        for name in (
            "map of views",
            "rows of blocks",
            "columns of a team",
            "scatter wider than a block",
            "tiles with k split",
        )
    ]
    with mock.patch.object(builder, "_NARROW_LIMIT", 0):
        check_all([source for f, *form in forms for source in sources(f, arguments(*form))], tmp_path)


def test_a_product_and_a_sum_stay_apart_and_move_in_runs(tmp_path):
    (source,) = sources(lambda x, y: x * y + x, arguments([(64,)] * 2))
    opcodes = disassembled(toolchain.assemble([toolchain.ptx(source, (9, 0))], (9, 0)), tmp_path)[source.name]
    assert [opcodes.count(name) for name in ("FMUL", "FADD", "FFMA", "LDG.E.128", "STG.E.128")] == [4, 4, 0, 2, 1]


def test_the_large_gemm_keeps_everything_in_registers(tmp_path):
    f, shapes = FULL_SIZE["large tiles in runs"]
    (source,) = sources(f, arguments(shapes))
    opcodes = disassembled(toolchain.assemble([toolchain.ptx(source, (9, 0))], (9, 0)), tmp_path)[source.name]
    assert opcodes.count("FFMA") == 1024 and not [opcode for opcode in opcodes if opcode.startswith(("LDL", "STL"))]


def test_nvvm_may_be_newer_than_nvjitlink_and_tools_that_do_not_fit_are_named():
    (source,) = sources(nv.negative, arguments([(3,)]))
    newer = re.sub(r"\.version \S+", ".version 99.9", toolchain.ptx(source, (9, 0)))
    assert toolchain.assemble([newer], (9, 0)).startswith(b"\x7fELF")
    with pytest.raises(nv.DeviceError, match=r"(?s)could not assemble.*novel.*numba-cuda 0"):
        toolchain.assemble([newer.replace("ret;", "novel;")], (9, 0))


def test_cubins_are_cached_and_need_no_row_stack(tmp_path):
    """NumPy 2.5 has no `row_stack`."""
    (source,) = sources(nv.negative, arguments([(3,)]))
    program = f"""
        import pickle, sys
        import numpy as np
        from nuvec._backends.cuda import toolchain

        vars(np).pop("row_stack", None)
        source = pickle.loads({pickle.dumps(source)})
        assert toolchain.cubin(source, (9, 0)).startswith(b"\\x7fELF") and not hasattr(np, "row_stack")
        print("numba" in sys.modules)
    """
    assert [run_python(program, NUVEC_CACHE_DIR=str(tmp_path)).strip() for _ in range(2)] == ["True", "False"]
