"""The Lightning strategy: wiring between the Trainer and the rest of the package."""
