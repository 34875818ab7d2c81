"""One module per command, which `cli.main` imports only when the command runs."""
