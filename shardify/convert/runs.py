"""Joining a scene's frames into the members of codecs that store several at once."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, islice

from shardify.codecs import Codec
from shardify.convert.encode import Cell, Sample


def with_runs_encoded(samples: Iterable[Sample], codecs: Mapping[str, Codec]) -> Iterable[Sample]:
    for name, codec in codecs.items():
        if codec.run_length > 1:
            samples = _join(samples, name, codec)
    return samples


def _join(samples: Iterable[Sample], name: str, codec: Codec) -> Iterator[Sample]:
    """A run's member goes to its first frame. A frame that lacks the column ends the run."""

    def layout(sample: Sample) -> object:
        cell = sample.cells.get(name)
        return cell and (cell.column, sample.field_sizes.get(name))

    for has_column, alike in groupby(samples, layout):
        if not has_column:
            yield from alike
            continue
        while run := list(islice(alike, codec.run_length)):
            cells = [sample.cells[name] for sample in run]
            data = codec.encode([cell.array for cell in cells if cell.array is not None])
            for sample, cell in zip(run, cells, strict=True):
                sample.cells[name] = Cell(cell.column, None)
            run[0].cells[name] = Cell(cells[0].column, data, frames=len(run))
            yield from run
