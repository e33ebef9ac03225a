from shardify.manage.copy import copy
from tests.helpers import assert_same_batches, convert
from tests.sampling.worlds import PHOTOS, Worlds, make


def test_samplers_that_read_the_index_give_the_same_batches(s3, tmp_path):
    copy(convert(Worlds(PHOTOS), tmp_path), s3.root, progress=False)
    options = {"clip_length": (2, 4), "frames_per_batch": 8, "steps_per_epoch": 3}
    assert_same_batches(make(s3.root, **options), make(tmp_path, **options))
