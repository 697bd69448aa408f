"""A copy or a pickle of a module holds all of it, however its class was declared."""

import copy
import dataclasses
import pickle

import attrs
import pytest

import nuvec as nv
from nuvec import nn


class Scaled:
    __slots__ = ()

    def __call__(self, x):
        return x * self.weight * self.scale


@nv.define
class Base(nn.Module, Scaled):
    weight: nv.Param
    scale = 1


class Undecorated(Base):
    def __init__(self, weight, scale):
        super().__init__(weight)
        self.scale = scale


@nv.define(slots=False)
class WithoutSlots(Base):
    scale: int = 1


@attrs.define(slots=False)
class PlainAttrs(Base):
    scale: int = 1


@dataclasses.dataclass
class Data(nn.Module, Scaled):
    weight: nv.Param
    scale: int = 1


@dataclasses.dataclass(slots=True)
class DataWithSlots(nn.Module, Scaled):
    weight: nv.Param
    scale: int = 1


@nv.define
class OwnState(Base):
    scale: int = 1

    def __getstate__(self):
        return self.weight, self.scale

    def __setstate__(self, state):
        self.weight, self.scale = state


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("cls", [Undecorated, WithoutSlots, PlainAttrs, Data, DataWithSlots, OwnState])
def test_a_copy_keeps_every_attribute(cls, copied):
    model = cls(nv.Param([2.0]), 3)
    twin = copied(model)
    assert twin(nv.ones(1)).tolist() == [6.0]
    assert list(twin.parameters()) == ["weight"]
    assert nv.tree.structure(twin) == nv.tree.structure(model)
