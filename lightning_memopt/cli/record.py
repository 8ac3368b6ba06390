"""What a run's folder says of its latest start: the config, and digests of the variables and the files."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from lightning_memopt.checkpoint import folders
from lightning_memopt.checkpoint.atomic import atomic_write
from lightning_memopt.cli.inputs import Contents
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.inputs.listing import CONFIG, CONFIG_HEADING, INPUTS


@dataclass
class Record:
    """Releases before format version 4 wrote only the config, with the values of its variables."""

    config: Any = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    contents: dict[str, Contents] = field(default_factory=dict)

    @classmethod
    def read(cls, root: Path) -> "Record":
        if not (root / CONFIG).exists():
            return cls()
        if not (text := (root / CONFIG).read_bytes()).startswith(CONFIG_HEADING):
            raise ConfigurationError(f"{root / CONFIG} is not a run's, and would be overwritten. Give another run_dir.")
        config = OmegaConf.to_container(OmegaConf.create(text.decode()))
        if not (path := root / INPUTS).exists():
            return cls(config)
        try:
            inputs = json.loads(path.read_bytes())
            return cls(config, inputs["variables"], {key: Contents(**each) for key, each in inputs["files"].items()})
        except (ValueError, LookupError, TypeError) as error:
            raise ConfigurationError(f"{path} is damaged. Remove it to carry on without comparing the data.") from error

    def write_config(self, root: Path) -> None:
        write(root / CONFIG, CONFIG_HEADING + OmegaConf.to_yaml(self.config).encode())

    def write_inputs(self, root: Path) -> None:
        files = {key: asdict(each) for key, each in self.contents.items()}
        write(root / INPUTS, json.dumps({"variables": self.digests, "files": files}).encode())


def write(path: Path, data: bytes) -> None:
    with folders.naming_failures(path), atomic_write(path) as file:
        file.write(data)
