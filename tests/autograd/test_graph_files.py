"""`Graph`: calling, drawing, saving, and reading files that are damaged or made to mislead."""

import gc
import re
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import numba
import numpy as np
import pytest
from helpers import assert_same, noise, run_python
from op_table import ROWS
from tools.fuzz_graphs import Scaled, edited, sample_graph

import nuvec as nv
from nuvec import nn, optim
from nuvec._core.base import dtypes
from nuvec._core.control.custom import CUSTOM
from nuvec._core.graph.primitive import Primitive
from nuvec._core.scalar.code import fma
from nuvec.autograd import Graph, no_grad, tracked, trained
from nuvec.autograd.saved.bodies import SCHEMAS

TESTS = Path(__file__).parents[1]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.nvgraph"


def reloaded(graph, path):
    graph.save(path)
    return Graph.load(path)


def test_a_process_without_the_code_goes_on_training(path):
    model, x, y = nn.Sequential(nn.Linear(3, 4), nv.tanh, nn.Dropout(0.25), nn.Linear(4, 2)), noise(5, 3), noise(5, 2)
    inputs = [tracked(x), tracked(y)]
    graph, optimizer = Graph(inputs, nn.losses.mse_loss(model(inputs[0]), inputs[1])), optim.SGD(0.1)
    graph.save(path)
    nv.random.seed(0)
    for _ in range(4):
        loss, grads = nv.value_and_grad(lambda m: nn.losses.mse_loss(m(x), y))(model)
        optimizer.update(model, grads)
    source = f"""
        import nuvec as nv
        from nuvec.autograd import Graph
        graph, optimizer = Graph.load({str(path)!r}), nv.optim.SGD(0.1)
        nv.random.seed(0)
        for _ in range(4):
            loss = graph({x.tolist()}, {y.tolist()})
            loss.backward()
            optimizer.update(graph)
            graph.zero_grad()
        print(loss.item())
    """
    assert float(run_python(source)) == loss.item()
    assert_same(reloaded(graph.eval_mode(), path)(x, y), nn.losses.mse_loss(model.eval()(x), y))


def test_a_loaded_graph_is_fed_compiled_and_differentiated(path):
    x, w = tracked([1.0, 2.0]), trained([3.0, 4.0])
    middle = x * w
    graph = reloaded(Graph([x], (middle.sum(), middle + tracked([1.0, 1.0]))), path)
    graph.inputs[0].feed([5, 6])
    graph.outputs[0].forward().backward()
    assert graph.outputs[0].item() == 39 and [p.grad.tolist() for p in graph.parameters()] == [[5, 6]]
    with no_grad():
        assert type(graph(x)[0]) is nv.Array and graph([x])[1].tolist() == [4, 9]
    assert nv.compile(nv.grad(lambda g, x: g(x)[0]))(graph, nv.ones(2)).weights[0].tolist() == [1, 1]
    assert Graph(middle, middle * w)([1, 1]).tolist() == [3, 4]
    with pytest.raises(ValueError, match=r"input 0 must have shape \(2,\)"):
        graph([1, 2, 3])


@pytest.mark.parametrize("row", [row for row in ROWS if row.is_traceable], ids=repr)
def test_every_op_is_saved(row, path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)
    usual = next(dtype for dtype in (nv.float32, *row.dtypes) if dtype in row.dtypes)
    others = [dtype for dtype in (nv.bool_, nv.uint8, nv.int64) if dtype in row.dtypes]
    for dtype in [usual, *others, *((nv.bfloat16, nv.complex64) if nv.float32 in row.dtypes else ())]:
        args = row._filled(row.forms[0], dtype)
        try:
            want = nv.tree.leaves(row.function(*map(nv.array, args)))
        except TypeError:
            assert dtype.kind in "cV"
            continue
        got = reloaded(Graph.trace(lambda *args: nv.tree.leaves(row.function(*args)), *args), path)(*args)
        assert [x._type for x in got] == [x._type for x in want]
        if dtype is usual:  # the rest would take more kernels
            assert_same(got, want)


def controlled(x):
    total, rows = nv.scan(lambda total, row: (total * row, total + nv.random.normal(())), 1.0, x, reverse=True)
    grown = nv.while_loop(lambda v: v.sum() < 20, lambda v: v * 2, x, max_steps=9)
    return total + nv.cond(total > 0, nv.checkpoint(nv.sin), nv.cos, rows).sum() + grown.sum()


@pytest.mark.parametrize("f", [controlled, nv.grad(controlled), Scaled((2, 0.5)), lambda x: nv.random.gamma(x)])
def test_loops_branches_draws_and_user_ops_are_saved(f, path):
    x = trained([1.0, 2.0, 0.5])
    graph = reloaded(reloaded(Graph.trace(f, x), path), path)
    nv.random.seed(1)
    got = graph(x)
    got.backward()
    nv.random.seed(1)
    want, pull = nv.vjp(f, x.detach())
    assert_same([got, x.grad], [want, *pull(nv.ones_like(want))])


def test_every_primitive_has_a_schema_or_a_reason():
    """Those without a batching rule, `fma` and the parts of complex functions exist only inside the compiler."""
    for file in (package := Path(nv.__file__).parent).rglob("*.py"):
        if re.search(r"[Pp]rimitive\(|= (ew\.)?op\(", file.read_text(encoding="utf-8")):
            import_module(".".join(file.relative_to(package.parent).with_suffix("").parts))
    gc.unfreeze()  # or it would not list what was there when the tests were collected
    known = [item for item in gc.get_objects() if type(item) is Primitive and (item.batch or item.is_source)]
    gc.freeze()
    assert len(known) > 100
    bare = [prim for prim in known if not (prim.schema or prim.is_identity or prim.unsaved_as or prim.scalar is fma)]
    assert [prim for prim in bare if not getattr(prim.scalar, "__qualname__", "").startswith("parts_by.")] == [CUSTOM]


def test_the_reader_imports_every_op_that_a_file_may_hold():
    source = "from nuvec.autograd.saved.bodies import SCHEMAS; print(*SCHEMAS)"
    pinned = re.findall(r"(?m)^nvgraph op (\w+)$", (TESTS / "api" / "pinned.txt").read_text(encoding="utf-8"))
    assert sorted(run_python(source).split()) == pinned


def test_the_format_page_lists_every_op_and_dtype():
    words = set(re.findall(r"`(\w+)`", (TESTS.parent / "docs" / "graph-format.md").read_text(encoding="utf-8")))
    assert {*SCHEMAS, *(dtype.name for dtype in dtypes.ALL)} - words == set()


def test_what_cannot_be_saved_says_so_and_keeps_the_old_file(path):
    clipped = nv.custom_function(lambda x: x)
    clipped.vjp(lambda x, cotangent, output: cotangent)
    path.write_text("old")
    for f, message in (
        (clipped, "custom derivative rule"),
        (lambda x: nv.debug.callback(print, x) or x, "callback"),
        (nv.kernel(numba.njit(lambda x, out: None)), "kernel"),
        (Scaled(np.ones(2)), "attribute 'factors' of test scaled"),
    ):
        with pytest.raises(nv.Error, match=message):
            Graph.trace(f, nv.ones(2)).save(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_version_1_still_opens():
    graph, x = Graph.load(TESTS / "fixtures" / "version1.nvgraph"), nv.linspace(-1, 1, 12).reshape(4, 3)
    for got, want in zip(graph.eval_mode()(x), sample_graph().eval_mode()(x), strict=True):
        np.testing.assert_allclose(got.detach(), want.detach(), 1e-5)


def first(header, name):
    entries = header["body"]["nodes"]
    sides = [inner for entry in entries if entry["op"] == "cond" for inner in entry["if_false"]["nodes"]]
    return next(entry for entry in entries + sides if entry["op"] == name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h: h.update(version=3, more=1), "version 3.*upgrade"),
        (lambda h: first(h, "tanh").update(op="__import__"), "'__import__'.*unknown op"),
        (lambda h: first(h, "user").update(name="os.system"), "'os.system' is an unknown op"),
        (lambda h: first(h, "user").update(attributes={"run": "x"}), "attribute 'run'"),
        (lambda h: first(h, "tanh").update(inputs=[h["body"]["outputs"][0]]), "cycle"),
        (lambda h: first(h, "tanh").update(shape=[9]), "unknown field 'shape'"),
        (lambda h: h["weights"][0].update(shape=[1 << 20, 1 << 20]), "limit"),
        (lambda h: h["weights"][0].update(crc32=0), "checksum"),
        (lambda h: h["inputs"][0].update(shape=[4, 2]), "should be"),
        (lambda h: first(h, "slice").update(starts=[3, 3]), "outside"),
        (lambda h: first(h, "as_strided").update(offset=12), "outside"),
        (lambda h: first(h, "loop").update(length=5), "5 rows"),
        (lambda h: first(h, "convolution").update(taps=[3]), "do not fit"),
    ],
)
def test_a_misleading_header_is_refused(change, message, path):
    path.write_bytes(edited((TESTS / "fixtures" / "version1.nvgraph").read_bytes(), change))
    with pytest.raises(ValueError, match=f"Graph.load: .*model.nvgraph: .*{message}"):
        Graph.load(path)


def test_cut_huge_deep_and_missing_files_are_refused(path):
    whole = (TESTS / "fixtures" / "version1.nvgraph").read_bytes()

    def nest(header):
        for _ in range(20):
            body = {"op": "checkpoint", "inputs": [0], "body": header["body"]}
            header["body"] = {"nodes": [body], "outputs": [0]}

    cases = [(whole[:length], "cut short") for length in (0, 5, 12, 16, 100, len(whole) - 1)]
    cases += [(whole + b"\0", "no weight"), (b"PK" + whole, "no graph file"), (whole[:8] + b"\xff" * 8, "limit")]
    cases += [(edited(whole, nest), "nested"), (whole[:8] + (10**5).to_bytes(8, "little") + b"[" * 10**5, "damaged")]
    for contents, message in cases:
        path.write_bytes(contents)
        with pytest.raises(nv.Error, match=message):
            Graph.load(path)
    with pytest.raises(FileNotFoundError):
        Graph.load(path.with_name("absent"))


def test_indices_and_trip_counts_from_a_file_are_checked_as_it_runs(path):
    def skip_the_check(header):
        first(header, "gather")["inputs"][1] = 1

    def overcount(header):
        body = first(header, "loop")["body"]
        far = {"op": "constant", "inputs": [], "shape": [], "dtype": "int64", "bits": f"{1 << 30:016x}"}
        body["nodes"].append(far)
        body["outputs"][1] = max(body["outputs"]) + 1

    def doubling(x, bound):
        return nv.while_loop(lambda v: v.sum() < 9, lambda v: v * 2, x, max_steps=4)

    for f, change in ((lambda x, i: x[i], skip_the_check), (doubling, overcount)):
        Graph.trace(f, nv.ones(3), nv.array([0])).save(path)
        path.write_bytes(edited(path.read_bytes(), change))
        graph = Graph.load(path)
        for run in (graph, no_grad()(graph), nv.grad(lambda x, i, graph=graph: graph(x, i).sum())):
            with pytest.raises(IndexError, match="1073741824 is out of range"):
                run(nv.ones(3), nv.array([1 << 30])).eval()


def test_the_reader_survives_fuzzing(tmp_path):
    source = f"""
        import sys
        sys.path.insert(0, {str(TESTS)!r})
        from tools.fuzz_graphs import fuzz
        print(*fuzz({str(tmp_path)!r}, seed=0, count=300, runs=1))
    """
    loaded, refused = map(int, run_python(source).split())
    assert loaded > 10 and refused > 150


def test_drawings_keep_names_as_text(path):
    name = '"]; <script>&\\\n'
    x = tracked([1.0], name=name)
    graph = reloaded(Graph(x, nv.tanh(x * trained([2.0], name="w"))), path)
    texts = [item.text for item in ElementTree.fromstring(graph._repr_svg_()).iter() if item.tag.endswith("text")]
    assert texts[::2] == ['"]; <script>&\\\ufffd', "w", "multiply", "tanh", "output 0"]
    dot = re.sub(r'"(\\.|[^"\\])*"', "", graph.to_dot())
    assert dot.count("label=") == 5 and dot.count("->") == 4 and "script" not in dot
