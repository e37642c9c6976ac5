"""Named tensors that ranks hold in pieces, written by one set of ranks and read by any other.

A piece is a range of a tensor's rows. It is stored under the key `NAME@FIRST_ROW`.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from facedist.checkpoint.store import EMBEDDER_NAME, state_name, verify
from facedist.errors import CheckpointError
from facedist.files import flush_to_disk


class Piece(NamedTuple):
    rows: Tensor  # live: a save copies from it, and a resume into it
    start: int = 0
    shared: bool = False  # every rank holds the same, so rank 0 alone writes it


State = dict[str, Piece]


def tensors_to_write(state: State, rank: int) -> dict[str, Tensor]:
    return {f"{name}@{piece.start}": piece.rows for name, piece in state.items() if rank == 0 or not piece.shared}


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        safetensors.torch.save_file(tensors, path)
    except SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):  # the only form in which it gives the cause
            raise OSError(int(number[1]), os.strerror(int(number[1])), path) from None
        raise
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
    flush_to_disk(path)


def read_embedder(checkpoint: Path, *, verified: bool = False) -> dict[str, Tensor]:
    if not verified:
        verify(checkpoint, [EMBEDDER_NAME])
    return safetensors.torch.load_file(checkpoint / EMBEDDER_NAME)


@torch.no_grad()
def read_state(checkpoint: Path, saved_world_size: int, state: State) -> None:
    """Fill the pieces of `state`. Files are mapped, so only the rows that it asks for are read."""
    missing = {name: len(piece.rows) for name, piece in state.items()}
    for rank in range(saved_world_size):
        with safe_open(checkpoint / state_name(rank), "pt") as file:
            for key in file.keys():  # noqa: SIM118
                name, _, start_text = key.rpartition("@")
                if (piece := state.get(name)) is None:
                    continue
                stored, start = file.get_slice(key), int(start_text)
                first = max(start, piece.start)
                end = min(start + stored.get_shape()[0], piece.start + len(piece.rows))
                if first < end:
                    piece.rows[first - piece.start : end - piece.start] = stored[first - start : end - start]
                    missing[name] -= end - first
    if name := next((name for name, count in missing.items() if count), ""):
        raise CheckpointError(
            f"{checkpoint} lacks {name}. Was it saved with another version of the backbone's library?"
        )
