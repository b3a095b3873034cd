"""Errors, files and wording that every package uses."""
