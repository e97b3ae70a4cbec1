"""Compile proto/*.proto into the descriptor set that the package ships."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROTO = ROOT / "proto"


def compile_schema(target: Path) -> None:
    sources = sorted(str(path.relative_to(PROTO)) for path in PROTO.rglob("*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={target}"]
    subprocess.run([*protoc, *sources], cwd=PROTO, check=True)


if __name__ == "__main__":
    compile_schema(ROOT / "caffelike" / "formats" / "schema.binpb")
