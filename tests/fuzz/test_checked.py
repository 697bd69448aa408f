"""The checked mode is chosen when nuvec is imported, so `wrong_plans.py` runs in a child process."""

from pathlib import Path

from helpers import run_python


def test_right_plans_pass_and_wrong_ones_are_caught():
    source = f"""
        import runpy, sys
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        runpy.run_module("fuzz.wrong_plans", run_name="__main__")
    """
    assert run_python(source, NUVEC_CHECKED="1", timeout=600).strip() == "done"
