"""Run `doit` here to build what recipes/ declares. Your own task_* functions can follow."""

from weightsmith import tasks

DOIT_CONFIG = tasks.config(__file__)
task_weightsmith = tasks.creator(globals())
