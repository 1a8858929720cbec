"""The `edge-rec` command: one module per subcommand, and everything that prints."""
