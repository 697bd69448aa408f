import re
import sys

import pytest

from nuvec import demo


def test_the_demo_learns_the_digits_and_reports_both_speeds(capsys):
    demo.main([])
    printed = capsys.readouterr()
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", printed.out)[1]) >= 97
    assert re.findall(r"(\w+): +[1-9][\d,]* steps per second", printed.out) == ["compiled", "uncompiled"]
    assert "100%" in printed.err


@pytest.mark.parametrize("module", ["sklearn", "tqdm"])
def test_a_missing_extra_is_explained(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match="pip install scikit-learn tqdm"):
        demo.main([])


def test_bad_options_are_refused(capsys):
    with pytest.raises(SystemExit):
        demo.main(["--epochs", "0"])
    assert "--epochs must be at least 1" in capsys.readouterr().err
