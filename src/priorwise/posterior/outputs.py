"""A model's outputs over draws and rows: held if they are few, and otherwise made again."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from priorwise.data.batches import Batch
from priorwise.errors import DataError
from priorwise.models.runners.row_loss import OutputFn
from priorwise.posterior.draws import Draws
from priorwise.posterior.prediction.tiles import Held, Tile, Tiles

MOST_HELD_OUTPUTS = 2**24
_SUMMARIES = 3  # each as large as one draw's outputs


def outputs_of(
    batches: Iterable[Batch],
    draws: Draws,
    again: Callable[[], Draws],
    finish: OutputFn,
    by_row: bool,
) -> Tiles:
    """Unless the result is `Held`, its first pass goes on with `draws`, and later ones `again`.

    Outputs that come in pieces need one row for each input's. If `by_row`, others need as many
    vectors for each, as a language model's flattened positions are.
    """
    made = _Remade(batches, draws.count, again, finish)
    tiles, held, size = made.tiles(draws), list[Tile](), 0
    for tile in tiles:
        vectors = made.example.shape[:-1].numel()
        if by_row and not held and len(made.example) > 1 and vectors % tile.rows.stop:
            _check_shape(made.example, tile.rows, made.example)
        held.append(tile)
        size += tile.outputs.numel()
        if size > MOST_HELD_OUTPUTS and draws.count > _SUMMARIES:
            _check_shape(tile.outputs[0], tile.rows, made.example)
            made.begun = itertools.chain(_emptying(held), tiles)
            return made
    if held[-1].rows.start:
        return Held(made.joined(_emptying(held)))
    return Held(torch.cat([tile.outputs for tile in held]))


def _emptying(tiles: list[Tile]) -> Iterator[Tile]:
    tiles.reverse()
    while tiles:
        yield tiles.pop()


class _Remade(Tiles):
    def __init__(
        self,
        batches: Iterable[Batch],
        draws: int,
        again: Callable[[], Draws],
        finish: OutputFn,
    ) -> None:
        self._batches, self._again, self._finish = batches, again, finish
        self.draws, self.rows = draws, 0
        self.begun: Iterator[Tile] | None = None

    def __iter__(self) -> Iterator[Tile]:
        begun, self.begun = self.begun, None
        return begun or self.tiles(self._again())

    def tiles(self, draws: Draws) -> Iterator[Tile]:
        rows = slice(0, 0)
        for batch in self._batches:
            rows, done = slice(rows.stop, rows.stop + batch.rows), 0
            self.rows = max(self.rows, rows.stop)
            for outputs in draws.stacks(batch, self._finish):
                if rows.start:
                    _check_shape(outputs[0], rows, self.example)
                elif not done:
                    self.example = outputs[0].clone()
                yield Tile(slice(done, done + len(outputs)), rows, outputs)
                done += len(outputs)

    def strips(self) -> Iterator[Tensor]:
        draws = self._again()
        most = max(1, MOST_HELD_OUTPUTS // 4 // (self.draws * self.example[0].numel()))
        for batch in self._batches:
            for start in range(0, batch.rows, most):
                yield draws(_rows_of(batch, slice(start, start + most)), self._finish)

    def whole(self) -> Tensor:
        return self.joined(iter(self))

    def joined(self, tiles: Iterator[Tile]) -> Tensor:
        outputs = self.example.new_empty(self.draws, self.rows, *self.example.shape[1:])
        for tile in tiles:
            outputs[tile.draws, tile.rows] = tile.outputs
        return outputs


def _rows_of(batch: Batch, rows: slice) -> Batch:
    return batch.map(lambda tensor: tensor[rows])


def _check_shape(output: Tensor, rows: slice, example: Tensor) -> None:
    if len(output) != rows.stop - rows.start:
        raise DataError(
            f"For {rows.stop - rows.start} rows the model's output has shape "
            f"{tuple(output.shape)}. Have it return one row for each, and give a single "
            "example as x[None]."
        )
    if output.shape[1:] != example.shape[1:]:
        raise DataError(
            "The batches give outputs of different shapes, which cannot be joined. "
            "Pad them to one length, or use `predict_batches`."
        )
