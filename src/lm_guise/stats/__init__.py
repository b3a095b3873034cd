"""Pure functions from scored cells to estimates and their uncertainty. No I/O."""
