"""A rank that `memopt train` starts. Rank 0 has checked the config, and chosen the checkpoint."""

from lightning_memopt.cli import launching, output, train
from lightning_memopt.cli.run_folder import RunFolder

if __name__ == "__main__":
    config = launching.inherited_job()
    try:
        with output.calm():
            folder = RunFolder(config)
            train.fit(config, train.build_trainer(config, folder), folder)
    except launching.EXPECTED as error:
        launching.exit_with(error)
