"""The sections of `make bench`. Each is a function that takes a `BenchmarkContext` and adds rows to its table."""
