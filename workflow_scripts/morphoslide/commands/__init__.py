"""A module per subcommand of `morphoslide`, with `add_arguments` and `run_command`."""
