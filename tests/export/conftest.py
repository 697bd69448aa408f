from functools import partial

import pytest

from export.runs import Exported


@pytest.fixture
def export(tmp_path):
    return partial(Exported, tmp_path / "model.onnx")
