"""Training state in one form for every engine, and the files that hold it."""
