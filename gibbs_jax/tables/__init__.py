"""Tables: what counts as one, its checked columns, and reading one from a file."""
