"""Reading a .npy file of token embeddings."""

from pathlib import Path

import numpy as np

from ..errors import UserError, brief


def read_embeddings(name: str, key: str, ids: int) -> np.ndarray:
    """[ids, D] in float32."""
    file = Path(name).expanduser()
    if not file.is_file():
        raise UserError(f"{key}={name}: there is no such file. Give index, or a .npy file with a row for each token.")
    try:
        table = np.lib.format.open_memmap(file, mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(f"{key}={name} is no array as np.save writes it: {brief(error)}") from None
    if table.dtype.kind not in "fiu" or table.ndim != 2 or len(table) != ids or table.shape[1] < 2:
        raise UserError(
            f"{key}={name} holds {table.dtype.name} of shape {list(table.shape)}. It needs a row of two or more "
            f"numbers for each of the {ids:,} token ids, as the angles between rows are the distances."
        )
    with np.errstate(over="ignore"):
        rows = np.array(table, np.float32, order="C")
        broken = np.flatnonzero(~np.isfinite(np.square(rows).sum(1)))
    if len(broken):
        raise UserError(f"{key}={name}: the row of id {broken[0]} has a number that is not finite, or is too large.")
    return rows
