import itertools

import pytest

import apr
from tests.tiny import Gguf, write_folder


@pytest.fixture
def export(tmp_path):
    """export(config, weights, files, **options) gives gguf-py's reading, with `path` and `report`."""
    numbers = itertools.count()

    def run(config, weights, files=None, **options):
        place = tmp_path / str(next(numbers))
        place.mkdir()
        path = place / "out.gguf"
        try:
            report = apr.convert(write_folder(place / "model", config, weights, files), path, **options)
        except apr.AprError:
            assert [entry.name for entry in place.iterdir()] == ["model"], "a refusal must write nothing"
            raise
        result = Gguf(path)
        result.path, result.report = path, report
        return result

    return run
