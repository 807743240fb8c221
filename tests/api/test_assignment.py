import dataclasses

import numpy as np
import pytest
from support import ADD, X, add_one, build, on

import pjrt_async as pa


def test_devices_and_ids_make_the_same_table(devices):
    table = pa.DeviceAssignment([[devices[5], 2], [7, devices[0]]])
    assert table == pa.DeviceAssignment(np.array([[5, 2], [7, 0]]))
    assert (list(table), table[1][0]) == ([(5, 2), (7, 0)], 7)
    assert len({table, pa.DeviceAssignment(table)}) == 1


@pytest.mark.parametrize(
    "table", [[], [[]], [0, 1], [[0, 1], [2]], [[0], [0]], [[-1]], [[0.0]], [["0"]], [[True]], None]
)
def test_bad_tables(table):
    with pytest.raises(pa.InvalidArgument, match="device_assignment"):
        pa.DeviceAssignment(table)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_replicas": 0},
        {"num_partitions": 1.5},
        {"device_ordinal": -1},
        {"device_ordinal": 0, "num_replicas": 2},
        {"device_assignment": [[0]]},
        {"device_assignment": pa.DeviceAssignment([[0], [1]]), "num_replicas": 4},
        {"device_assignment": pa.DeviceAssignment([[0], [1]]), "num_partitions": 2},
    ],
    ids=str,
)
def test_bad_options(settings):
    with pytest.raises(pa.InvalidArgument, match=next(iter(settings))):
        pa.BuildOptions(**settings)


def test_options_are_frozen_and_take_their_counts_from_the_assignment():
    options = on([0, 1, 2], [3, 4, 5])
    assert "num_replicas=2, num_partitions=3" in str(options)
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.num_replicas = 1


@pytest.mark.parametrize("program", [(add_one, X), (ADD,)], ids=["function", "text"])
def test_assignments_stay_within_the_runtime(devices, program):
    with pa.Runtime([devices[d] for d in (6, 3, 5, 1)]) as rt:
        default = rt.default_device_assignment(2, 2)
        assert default == pa.DeviceAssignment([[6, 3], [5, 1]])
        both = pa.BuildOptions(num_replicas=2, num_partitions=2)
        assert build(rt, *program, options=both).device_assignment == default
        for options, message in [
            (pa.BuildOptions(num_replicas=5), "needs 5 devices, but this runtime has 4"),
            (pa.BuildOptions(device_ordinal=0), "device_ordinal: expected one of"),
            (on([6], [0]), "device_assignment: expected one of"),
            (on([6], [99]), "device_assignment: expected one of"),
        ]:
            with pytest.raises(pa.InvalidArgument, match=message):
                build(rt, *program, options=options)
