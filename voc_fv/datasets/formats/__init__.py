"""One reader per label format. Each takes a `FileIndex` and returns a `RowSet`, except the devkit, a `Layout`."""
