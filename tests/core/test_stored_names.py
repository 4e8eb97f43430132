"""Field names that reach files. Renaming one would make stored runs unreadable."""

import dataclasses

import numpy as np
import pytest

from canter.core.behaviour import Behaviour
from canter.core.columns import Column, TableColumns
from canter.core.spaces import Leaf, Nest, Space
from canter.core.tensors import to_tensors
from canter.curricula.reverse import Round
from canter.tasks.point import PointState

STORED_FIELDS = {
    Behaviour: "observation action masked action_repeat frame_stack dropped name keeps_normalizers "
    "image_size atari columns wider_action",
    Leaf: "kind shape dtype low high ragged offset full_shape shrinking words levels",
    Nest: "kind children",
    Space: "name root",
    Round: "number starts tries wins decisions archive noise walked history",
}


@pytest.mark.parametrize("kind", STORED_FIELDS, ids=lambda kind: kind.__name__)
def test_stored_fields_keep_their_names(kind):
    assert {field.name for field in dataclasses.fields(kind)} == set(STORED_FIELDS[kind].split())


def test_a_tables_stored_columns_keep_their_names():
    assert list(TableColumns.model_fields) == ["observation", "action"]
    assert " ".join(Column.model_fields) == "name shape kind dtype low high words levels is_stated"


def test_the_point_task_keeps_its_tensor_names():
    assert list(to_tensors(PointState(np.zeros(2), np.zeros(2)))) == ["position", "goal"]
