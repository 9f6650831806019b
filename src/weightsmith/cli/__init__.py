"""The `weightsmith` command.

main.py chooses the subcommand, and imports only its module. Each such module has `configure(parser)`, which
adds its arguments, and `run(arguments)`, which returns the exit status. They share arguments.py and
progress.py. parser.py makes the parsers, help.py has each command's purpose and examples, and mistakes.py
works out the line that was meant by one that is refused.
"""
