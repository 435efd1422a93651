"""To be written."""


def add_arguments(parser): ...
