from fakes.fixtures import block_import, fake_gpu, rtx_engine_path  # noqa: F401
