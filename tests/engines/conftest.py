from fakes.fixtures import block_import, fake_gpu  # noqa: F401
