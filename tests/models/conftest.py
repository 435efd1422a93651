def pytest_ignore_collect(config):
    """These take minutes, so they run only when they are asked for by name."""
    return None if any("tests/models" in argument for argument in config.args) else True
