"""The LightningDataModules: thin shells that hold a spec. Nothing else in this package imports Lightning."""
