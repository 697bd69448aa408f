"""Runs the reproducibility check with kernels laid out for ARM, and compiles them for ARM too. For a child process.

The IR is portable, so this CPU can run it. A last line of JSON gives the IR and the assembly of each module.
"""

import json
import os
from unittest import mock

import llvmlite.binding as llvm

import nuvec as nv
from nuvec import reproduce
from nuvec._backends.cpu import codegen, loader
from nuvec._backends.cpu.runtime import binding, native_driver
from nuvec._backends.cpu.target import target

TRIPLE = "aarch64-unknown-linux-gnu"


def pretend_to_be_arm():
    """Only the kernels' generators are fooled: the rest has made its choices by then, and keeps them."""
    for choose in (binding.driver, codegen._shell, codegen._machine):
        choose()
    os.environ.update(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    target.cache_clear()
    with mock.patch.object(llvm, "get_process_triple", lambda: TRIPLE):
        assert target().is_arm


@nv.compile
def rarer_instructions(x):
    """Those that some CPUs leave to a library, and that the check does not use."""
    wide = x.astype(nv.float64)
    rounded = [f(y) for f in (nv.floor, nv.ceil, nv.trunc, nv.round, nv.sqrt) for y in (x, wide)]
    casts = [y.astype(dtype) * 3 for dtype in (nv.float16, nv.bfloat16, nv.uint64) for y in (x, wide)]
    return rounded, casts, x % 3


def arm_assembly(sources):
    """By nuvec's own pipeline, with another machine at its end."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine, shell = codegen._machine.__wrapped__(), llvm.parse_bitcode(codegen._shell())
    machine.emit_object = lambda module: machine.emit_assembly(module).encode()
    shell.triple, shell.data_layout = TRIPLE, str(machine.target_data)
    with mock.patch.multiple(codegen, _machine=lambda: machine, _shell=shell.as_bitcode):
        return [codegen.compile_object(source).decode() for source in sources]


def main(options):
    pretend_to_be_arm()
    with mock.patch.object(loader, "link", wraps=loader.link) as link:
        reproduce.main(options)
        nv.eval(rarer_instructions(nv.ones(100)))
    modules = [native_driver.driver_module(), *(call.args[0] for call in link.call_args_list)]
    sources = list(dict.fromkeys(map(str, modules)))
    print(json.dumps(list(zip(sources, arm_assembly(sources), strict=True))))
