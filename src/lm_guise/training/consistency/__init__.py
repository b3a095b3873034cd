"""Consistency training: the model is to infer the same of a speaker after either guise."""
