"""A team on a real cluster. tests/calibration/test_cluster.py has the jobs that use one."""

import pytest

from apr.tensors.team import team_for
from tests.dask_cluster import dask_cluster

pytestmark = pytest.mark.slow


class ShortOfMemory:
    """A member that makes Dask spill what it can, as Dask does when a worker's memory is 70% full."""

    def __init__(self, items, job):
        self.count = 0
        self.add(1)

    def add(self, number):
        from distributed import get_worker

        self.count += number
        results = get_worker().data
        results.evict()
        return self.count, len(results.disk)


def test_a_member_is_never_spilled_to_its_workers_disk(tmp_path):
    import distributed

    with (
        dask_cluster(tmp_path, workers=1) as (address, _),
        distributed.Client(address) as client,
        team_for(client, 1, None, ShortOfMemory) as team,
    ):
        assert team.tell(ShortOfMemory.add, 2) == (3, 0)
