"""A rank that `memopt train` starts. Rank 0 has checked the config, and chosen the checkpoint."""

from lightning_memopt.cli import launching, output, signals, train
from lightning_memopt.cli.redaction import keep_from_output
from lightning_memopt.cli.run_folder import RunFolder
from lightning_memopt.cli.settings import Settings

if __name__ == "__main__":
    config, spellings = launching.inherited_job()
    try:
        with output.calm():
            (settings := Settings(config)).spellings = spellings
            keep_from_output(spellings)
            folder = RunFolder(config, settings)
            train.fit(config, train.build_trainer(config, folder), folder)
    except launching.EXPECTED as error:
        launching.exit_with(error)
    except KeyboardInterrupt:
        raise SystemExit(signals.EXIT_INTERRUPTED) from None
