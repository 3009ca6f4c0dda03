"""Lays a table out by hand, so that no terminal's width cuts a number or an id."""

from collections.abc import Container, Iterator, Sequence

from rich.cells import cell_len


def columns(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> Iterator[str]:
    """One line for each row. The columns in `right` are numbers."""
    from backstay.config.faults import printable

    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        spaces = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = (spaces[i] + c if i in right else c + spaces[i] for i, c in enumerate(row))
        yield "  ".join(padded).rstrip()
