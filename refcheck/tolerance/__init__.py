"""`Auto`: a tolerance for each element, derived from the reference. docs/auto.md has the model."""
