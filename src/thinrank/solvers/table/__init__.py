"""One dense real matrix, whose rank and noise are not given."""
