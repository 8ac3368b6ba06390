"""The LightningModules and DataModules that the configs name. They use only the public API."""
