"""Plans and kernels that are wrong on purpose. Without NUVEC_CHECKED=1 they would damage the process."""

from unittest import mock

import numpy as np
import pytest

import nuvec as nv
from nuvec._backends.cpu import program
from nuvec._backends.cpu.checked import CHECKED
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import Call, KernelBuilder
from nuvec._compiler.language import CustomCall, Launch, Matmul, touched

X = np.arange(16 * 48, dtype=np.float32).reshape(16, 48) % 7
PLACES = np.arange(40) % 16


def program_of(f, *args):
    """The program that the function compiles to, once it has given NumPy's values with no complaint."""
    build = program.CpuProgram.__init__
    with mock.patch.object(program.CpuProgram, "__init__", autospec=True, side_effect=build) as built:
        np.testing.assert_array_equal(nv.compile(lambda *xs: f(nv, *xs))(*map(nv.array, args)), f(np, *args))
    return built.call_args.args[0]


def refuses(plan, args, message):
    with pytest.raises(nv.DeviceError, match=f"NUVEC_CHECKED: the kernel `{message}"):
        program.CpuProgram(plan).run(args)


def moved(view, elements):
    return view._replace(layout=view.layout._replace(offset=view.layout.offset + elements))


def with_step(plan, kind, change):
    place = next(place for place, step in enumerate(plan.steps) if isinstance(step, kind))
    return plan._replace(steps=[change(step) if n == place else step for n, step in enumerate(plan.steps)])


def with_operand(plan, home, elements):
    def change(step):
        operands = [o._replace(offset=o.offset + elements * (o.buffer.root.home == home)) for o in step.operands]
        return step._replace(operands=tuple(operands))

    return with_step(plan, Launch, change)


def a_vector_kernel_is_off_by_one():
    x = X.ravel()[:37].copy()  # its last vector is masked
    right = program_of(lambda xp, x: x + x, x)
    refuses(with_operand(right.plan, "input", -1), [x], r"element-wise over \(37,\): add` tried to read at byte -4 of")
    refuses(
        with_operand(right.plan, "output", 1), [x], ".* tried to write at byte .* of its output buffer of 37 float32"
    )
    refuses(right.plan, [x[:-1]], ".* tried to read .* read-only input")


def a_refused_write_is_not_made():
    right = program_of(lambda xp, x: x + x, np.ones(1 << 15, np.float32))
    memory = np.zeros(2 + (1 << 15), np.float32)
    with pytest.raises(nv.DeviceError):
        program.CpuProgram(with_operand(right.plan, "output", 1)).native(np.ones(1 << 15, np.float32), memory[1:-1])
    assert memory[-1] == 0


def a_gather_leaves_its_source():
    plan = program_of(lambda xp, x, places: x[places, 0], X, PLACES).plan
    refuses(plan, [X[:15], PLACES], ".* tried to read at byte 2880 of its read-only input buffer of 768 float32")


def a_product_strays_into_its_neighbour_in_the_arena():
    plan = program_of(lambda xp, x: ((x + x) @ (x.T - 1)).sum(), X).plan
    step = next(step for step in plan.steps if isinstance(step, Matmul))
    low, high = sorted(touched(step)[0], key=lambda buffer: buffer.root.place)
    assert low.root.place + low.nbytes == high.root.place
    side = "a" if step.a.buffer is low else "b"
    wrong = with_step(plan, Matmul, lambda step: step._replace(**{side: moved(getattr(step, side), 1)}))
    refuses(wrong, [X], "matmul of .* tried to read .* arena buffer of 768 float32")
    refuses(plan._replace(arena_bytes=plan.arena_bytes - 64), [X], ".* tried to write .* arena buffer")


def a_scan_writes_too_far():
    plan = program_of(lambda xp, x: xp.cumsum(x, 1), X[:, :9].copy()).plan
    wrong = with_step(plan, CustomCall, lambda step: step._replace(outputs=[moved(step.outputs[0], 1)]))
    refuses(wrong, [X[:, :9].copy()], "accumulate of .* tried to write")


def _stray_kernel(where):
    kernel = KernelBuilder()
    source, index = kernel.next_pointer(), kernel.next_integer()
    places = {"scratch": kernel.scratch, "stack": kernel.fn.stack("[8 x i64]"), "input": source}
    places.get(where, index.convert("inttoptr", "ptr")).at(index).store(1)
    return kernel.module


def a_kernel_writes_where_it_has_no_right_to():
    x = X.ravel()[:37].copy()
    plan = program_of(lambda xp, x: x + x, x).plan

    def stray(where, index):
        def call(launch, address):
            return Call(routine(_stray_kernel, where), [address(touched(launch)[0][0], 0), index], 1, 1, 64)

        return mock.patch.object(program, "launch_call", call)

    for where in ("scratch", "stack"):
        with stray(where, 7):
            program.CpuProgram(plan).run([x])
    for where, index, place in [
        ("scratch", 8, "at byte 64 of its 64 bytes of scratch"),
        ("stack", 8, "outside all of its memory"),
        ("input", 0, "at byte 0 of its read-only input"),
        ("nowhere", 0, "outside all of its memory"),
    ]:
        with stray(where, index):
            refuses(plan, [x], f".* tried to write {place}")


if __name__ == "__main__":
    assert CHECKED
    a_vector_kernel_is_off_by_one()
    a_refused_write_is_not_made()
    a_gather_leaves_its_source()
    a_product_strays_into_its_neighbour_in_the_arena()
    a_scan_writes_too_far()
    a_kernel_writes_where_it_has_no_right_to()
    print("done")
