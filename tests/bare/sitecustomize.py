"""With this folder on PYTHONPATH, Python lacks what a stock PyTorch GPU image lacks."""

import sys

sys.modules.update(
    dict.fromkeys(["lmdb", "cramjam", "google_crc32c", "ruff", "plyvel", "grpc_tools"])
)
