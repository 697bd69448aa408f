"""A write to what NumPy would make a view gives NumPy's result, stays in a view that is used, or raises."""

import gc
import random
import weakref

import numpy as np
import pytest

import nuvec as nv
from nuvec.autograd import no_grad, tracked, trained

START = np.arange(12.0).reshape(3, 4)[:, ::-1].copy()
LOST = "changed and not read again"

AS_IN_NUMPY = [
    "x[0][1] = 1",
    "x[0][1] += 1",
    "x[1] *= 2",
    "x[:2][:, 0] = 1",
    "x[None][0][1][2] = 1",
    "x[np.int64(1), ::-2][0] = 1",
    "x[..., 1][0] = 1",
    "x.T[0] = 1",
    "x.mT[1:][0] -= 1",
    "x.reshape(-1)[5] = 1",
    "x[1:].reshape(4, 2)[1] = 1",
    "x.ravel()[::5] = 1",
    "x.real[...] = 1",
    "x[1].fill(1)",
    "x[::-1][0].sort()",
    "xp.flip(x)[0] = 1",
    "xp.rot90(x)[0] = 1",
    "xp.expand_dims(x, 0)[0, 1] = 1",
    "xp.split(x, 2, axis=1)[1][0] = 1",
    "xp.asarray(x)[0] = 1",
    "np.negative(x[0], out=x[1])",
    "for row in x: row += 1",
    "for row in x: row -= row.min(); row /= row.max(); row.sum()",
    "for i, row in enumerate(x): row[i] = -1",
    "for i, row in enumerate(x): x[-1] += row",
    "for row, k in zip(x, [2, 3]): row[1:][0] *= k",
    "for row in x: x[:, 0] = 1; row *= 2",
    "for column in x.T[1:]: column *= column.max()",
    "for block in x[None]:\n for row in block: row += 1",
    "def change(row): row[0] = 1; row[1] = 2; row *= 3\nchange(x[1])",
    "def change(a): row = a[1]; row += 1\nchange(x[1:])",
    # These are copies in NumPy too.
    "x[[0, 1]][0] = 1",
    "x[np.ones(3, bool)][0] = 1",
    "x.flatten()[0] = 1",
    "x.copy()[0] = 1",
    "xp.roll(x, 0)[0] = 1",
    "xp.tile(x, 1)[0] = 1",
]
REFUSED = [
    "for i in range(3): row = x[i]; row += 1",
    "for part in xp.split(x, 3): part += 1",
    "rows = list(x)\nfor row in rows: row += 1",
    "row = x[0]; x[0, 0] = 1; row[1] = 2; del row",
    "row = x[0]; row += 1; x = x * 1; del row",
    "def change(row): row -= 1; row /= row.max()\nchange(x[1])",
    "x.T.reshape(-1)[1] = 1",
    "x.reshape(-1, order='F')[1] = 1",
    "x.diagonal()[0] = 1",
    "xp.broadcast_to(x, (2, 3, 4))[0] = 1",
    "xp.einsum('ij->ji', x)[0] = 1",
    "x.view(xp.int64)[0] = 1",
    "x.imag[0] = 1",
]


def written(statement, x, xp=nv):
    names = {"x": x * 1, "xp": xp, "np": np}
    exec(statement, names)
    x = names["x"]
    names.clear()
    return x


WAYS = {
    "plain": lambda f: f,
    "compiled": nv.compile,
    "differentiated": lambda f: lambda x: nv.vjp(f, x)[0],
    "mapped": lambda f: lambda x: nv.vmap(f)(x[None])[0],
    "in a loop": lambda f: lambda x: nv.fori_loop(0, 1, lambda i, x: f(x), x),
    "on variables": lambda f: lambda x: f(tracked(x)),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_writes_through_temporaries_give_numpys_result(way):
    program = "\n".join(f"{statement}\nx = x * 1 + last\nlast = x / 4" for statement in AS_IN_NUMPY)
    got = way(lambda x: written("last = 0\n" + program, x))(nv.array(START))
    np.testing.assert_allclose(got.tolist(), written("last = 0\n" + program, START, np))


@pytest.mark.parametrize("statement", AS_IN_NUMPY)
def test_each_write_gives_numpys_result(statement):
    for _ in range(12):  # repeated calls take other paths
        assert written(statement, nv.array(START)).tolist() == written(statement, START, np).tolist()


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("statement", REFUSED)
def test_a_write_that_is_not_sure_to_be_for_the_base_raises(statement, way):
    f = way(lambda x: written(statement, x))
    for _ in range(2):  # no trace is kept
        with pytest.raises(nv.Error, match=LOST):
            f(nv.array(START)).tolist()
        gc.collect(0)


def test_a_lost_write_names_its_line_once_and_spares_the_base():
    x = nv.array(START)
    row = x[0]
    row += 1
    with pytest.raises(nv.Error, match=rf"{LOST}.*x\[i\] \+= v.*test_views.py:\d+"):
        print(x.sum())
    assert x.tolist() == START.tolist()


def test_the_lost_writes_of_one_loop_raise_once():
    x = nv.zeros((3, 2))
    rows = list(x)
    for row in rows:
        row += 1
    with pytest.raises(nv.Error, match=LOST):
        x.tolist()
    del rows, row
    assert (x + nv.ones(2)).tolist() == [[1, 1]] * 3


def test_a_view_that_the_program_goes_on_to_use_is_its_own():
    x = nv.array(START)
    head, flat = x[:2], x.reshape(-1)
    head[0] = 1
    flat += 1
    total = x + flat.reshape(3, 4)
    assert head.tolist() == [[1] * 4, START[1].tolist()]
    assert x.tolist() == START.tolist()
    del head, flat
    assert (x.tolist(), total.tolist()) == (START.tolist(), (2 * START + 1).tolist())

    @nv.compile
    def unpacking(x):
        first, second, _ = x
        first += second
        return x[2] * first

    assert unpacking(x).tolist() == ((START[0] + START[1]) * START[2]).tolist()


def test_a_changed_view_must_be_read_before_its_base_is_shown(capsys):
    x = nv.zeros(2)
    head = x[:1]
    head[0] = 1
    print(head, x)
    assert capsys.readouterr().out == "array([1.], dtype=float32) array([0., 0.], dtype=float32)\n"
    tail = x[1:]
    tail[0] = 1
    with pytest.raises(nv.Error, match=LOST):
        print(x, tail)
    assert (x.tolist(), tail.tolist()) == ([0, 0], [1])


def test_gradients_flow_through_a_write_to_a_view():
    def f(w):
        x = nv.zeros((2, 2))
        x.T[0] = w
        for row in x:
            row *= w[0]
        return x.sum()

    assert nv.grad(f)(nv.array([2.0, 3.0])).tolist() == [2 * 2 + 3, 2]


def test_a_traced_index_writes_through():
    def body(i, x):
        x[i][i] = 7
        return x

    assert nv.fori_loop(0, 2, body, nv.zeros((2, 2))).tolist() == [[7, 0], [0, 7]]


def test_parts_of_complex_numbers_write_through():
    z = nv.array([1 + 2j, 3 + 4j])
    z.real[0] = 5
    z.imag[1] *= np.inf
    assert z.tolist() == [5 + 2j, complex(3, np.inf)]


@pytest.mark.parametrize(
    "run",
    [lambda f, x: nv.cond(nv.array(True), f, f, x), lambda f, x: nv.scan(lambda c, row: (c, f(row)), 0, x)],
    ids=["operand", "row"],
)
def test_a_body_that_drops_its_write_to_a_copy_raises(run):
    x = nv.zeros((2, 2))
    run(lambda y: y.assign(1), x)
    assert x.tolist() == [[0, 0]] * 2
    with pytest.raises(nv.Error, match=LOST):
        run(lambda y: y.fill(1), x)
        x.tolist()
    assert x.tolist() == [[0, 0]] * 2


def test_a_step_writes_through_to_its_state():
    @nv.compile_mut
    def step(state):
        state["x"][0][1] += 1

    state = {"x": nv.zeros((2, 2))}
    for _ in range(3):
        step(state)
    assert state["x"].tolist() == [[0, 3], [0, 0]]


@pytest.mark.parametrize("way", [nv.compile, WAYS["in a loop"]], ids=["compiled", "in a loop"])
def test_a_trace_cannot_write_through_to_what_it_captures(way):
    outside = nv.zeros((2, 2))

    def f(x):
        outside[0][1] = 1
        return x

    with pytest.raises(nv.Error, match="the function changes"):
        way(f)(nv.ones(2))
    assert outside.tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("make", [nv.Param, trained])
def test_parameters_are_written_through(make):
    w = make(nv.zeros((2, 2)))
    w[0][1] = 1
    with no_grad():
        w.T[0] = 2
    assert w.tolist() == [[2, 1], [2, 0]]


def test_a_detached_variable_is_a_view():
    w = trained([1.0, 2.0])
    w.detach()[0] = 5
    assert w.tolist() == [5, 2]


def test_a_view_keeps_neither_its_base_nor_a_chain_of_links():
    x = nv.zeros(3000)
    rest, gone = x[1:], weakref.ref(x)
    for _ in range(2000):
        rest = rest[1:]
    links, fields = 0, rest._base
    while fields is not None:
        links, fields = links + 1, fields[4]
    assert links < 20
    rest[1:][0] = 1
    del rest
    with pytest.raises(nv.Error, match=LOST):
        x.tolist()
    del x
    gc.collect()
    assert gone() is None


STEPS = [
    "{new} = {old}[{i}:]",
    "{new} = {old}[:, ::-1]",
    "{new} = {old}.T",
    "{old}[0] = {i}",
    "{old}[0][0] += {i}",
    "{old} *= 2",
    "{old}.T[-1][-1] = {i}",
    "for row in {old}: row += {i}\nrow = None",
]


def test_random_writes_to_views_that_are_never_read_reach_the_base_or_raise():
    """Each view takes one write and is dropped, so NumPy is the oracle."""
    rng, answered = random.Random(0), 0
    for _ in range(300):
        lines, names = [], ["x"]
        for new in "abc"[: rng.randint(0, 3)]:
            lines.append(
                rng.choice(STEPS[:3]).format(new=new, old=rng.choice(names), i=rng.randint(0, 1) * (new == "a"))
            )
            names.append(new)
        lines += [rng.choice(STEPS[3:]).format(old=rng.choice(names), i=rng.randint(1, 9))]
        lines += [f"del {name}" for name in rng.sample(names[1:], len(names) - 1)]
        program = "\n".join(lines)
        try:
            got = written(program, nv.array(START)).tolist()
        except nv.Error as error:
            assert LOST in str(error), program
        else:
            answered += 1
            assert got == written(program, START, np).tolist(), program
    assert answered > 250


def test_a_step_on_a_view_writes_through():
    @nv.compile_mut
    def step(row):
        row += 1

    x = nv.zeros((4, 2))
    for _ in range(3):
        step(nv.zeros(2))
    for i in range(4):
        step(x[i])
    for row in x:
        step(row)
    assert x.tolist() == [[2, 2]] * 4


@pytest.mark.parametrize("outer", [lambda f: f, nv.compile_mut])
@pytest.mark.parametrize("inner", [lambda f: f, nv.grad, nv.vmap, nv.checkpoint, lambda f: nv.vmap(nv.grad(f))])
def test_a_transform_keeps_a_write_that_it_reads_in_the_view(outer, inner):
    def clear(view, reads):
        before = view.sum()
        view.reshape(-1)[:] = 0
        return view.sum() if reads else before

    def step(view, reads):
        inner(lambda view: clear(view, reads))(view)

    for reads in (True, False):
        x = nv.ones((2, 1, 2))
        outer(step)(x[0], reads)
        assert x.tolist() == [[[reads, reads]], [[1, 1]]]


def test_a_stale_view_never_overwrites_later_steps():
    @nv.compile_mut
    def step(x):
        x += 1

    x = nv.zeros((2, 2))
    for steps in (5, 1, 2, 3, 4):  # a generated call takes turns between its nodes
        row = x[0].eval()
        for _ in range(steps):
            step(x)
        row[1] = 0
        del row
        with pytest.raises(nv.Error, match=LOST):
            x.tolist()
    assert x.tolist() == [[15, 15]] * 2


def test_an_optimizer_writes_through_to_a_view():
    x, opt = nv.zeros((20, 2)), nv.optim.SGD(1.0)
    for i in range(20):
        opt.update(x[i], nv.ones(2))
    assert x.tolist() == [[-1, -1]] * 20


def test_a_changed_view_of_a_living_array_keeps_the_generated_call(monkeypatch):
    data = nv.ones((2, 2))
    w, slope = data[0], nv.compile(lambda w, data: data @ w)
    for step in range(5):
        w -= slope(w, data) / 4
        if step == 2:
            monkeypatch.setattr(type(slope), "_keyed_call", None)
    assert w.tolist() == [1 / 32] * 2
