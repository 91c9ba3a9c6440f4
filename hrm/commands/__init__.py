"""The commands of `python -m hrm`. Each has `define_flags(values)` and `run(values, *files)`."""
