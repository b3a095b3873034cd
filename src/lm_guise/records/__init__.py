"""What is stored of a run: the schema, its migrations, and the result files that hold it."""
