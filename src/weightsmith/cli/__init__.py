"""The weightsmith command: one module per subcommand."""
