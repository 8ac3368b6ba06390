"""Undoes side effects. All that runs a block or a step again takes a `Snapshot` first."""
