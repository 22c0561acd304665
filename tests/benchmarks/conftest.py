from fakes.fixtures import fake_gpu  # noqa: F401
