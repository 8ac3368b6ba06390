"""What one rank writes of a sharded save, in a form that needs neither the model nor a collective."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_memopt.checkpoint.atomic import atomic_write
from lightning_memopt.checkpoint.torch_writer import Pickled
from lightning_memopt.errors import CheckpointError

Lengths = dict[str, list[int]]  # of the parts of each file


@dataclass(frozen=True)
class RankFiles:
    files: Mapping[str, Sequence[Pickled | bytes]]  # each is its parts, end to end
    write_index: Callable[[Path, Lengths], None]  # runs on rank 0, once every rank has written
    of_index: Sequence[Pickled] = ()  # what that writes

    def pickles(self) -> list[Pickled]:
        return [*(part for parts in self.files.values() for part in parts if isinstance(part, Pickled)), *self.of_index]

    def write(self, folder: Path) -> Lengths:
        lengths: Lengths = {}
        for name, parts in self.files.items():
            with atomic_write(folder / name) as file:
                for part in parts:
                    start = file.tell()
                    part.write(file) if isinstance(part, Pickled) else file.write(part)
                    lengths.setdefault(name, []).append(file.tell() - start)
        return lengths

    def finish(self, folder: Path, of_each_rank: Sequence[Lengths]) -> None:
        lengths = {name: parts for own in of_each_rank for name, parts in own.items()}
        listed = {path.name for path in folder.glob("*")}
        if unseen := [name for name in lengths if name not in listed and not (folder / name).exists()]:
            raise CheckpointError(f"it cannot see {unseen[0]}: sharded checkpoints need a folder that all ranks share.")
        self.write_index(folder, lengths)
