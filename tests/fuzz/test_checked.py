"""The checked mode is chosen when nuvec is imported, so these run in child processes."""

from pathlib import Path

from helpers import run_python


def run_checked(module, *arguments):
    source = f"""
        import runpy, sys
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        sys.argv[1:] = {list(arguments)}
        runpy.run_module({module!r}, run_name="__main__")
    """
    return run_python(source, NUVEC_CHECKED="1", timeout=900)


def test_right_plans_pass_and_wrong_ones_are_caught():
    assert run_checked("fuzz.wrong_plans").strip() == "done"


def test_random_programs_stay_inside_their_buffers():
    assert "4 programs in the checked mode" in run_checked("fuzz", "4", "--seed", "1")


def test_so_do_they_at_other_sizes():
    source = """
        import nuvec as nv
        f = nv.compile(lambda x, i: (x @ x.T)[i] / x.shape[0], shapeless=True)
        print([f(nv.ones((rows, 3)), nv.array([1])).sum().item() for rows in (2, 4, 8)])
    """
    assert run_python(source, NUVEC_CHECKED="1").strip() == "[3.0, 3.0, 3.0]"
