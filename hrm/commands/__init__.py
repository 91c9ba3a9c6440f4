"""The commands of `python -m hrm`. Each has `define_flags(parser)` and `run(args)`."""
