"""How a cell ended, as its folder keeps it."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from caffelike.errors import InputError, error_context
from caffelike.files import write_whole

LOG_FILE = "train.log"
OUTCOME_FILE = "outcome.json"


@dataclass
class Outcome:
    # pending, finished, diverged or failed
    status: str = "pending"
    message: str = ""
    # The last test's outputs. One that is not finite is None, since JSON has no NaN.
    outputs: dict[str, float | None] = field(default_factory=dict)
    # For the outputs that can be ranked: 1 if higher is better, and -1 if lower is.
    signs: dict[str, int] = field(default_factory=dict)

    @property
    def is_final(self) -> bool:
        """A failure may be the machine's, so that cell gets another try."""
        return self.status in ("finished", "diverged")

    def write(self, folder: str) -> None:
        text = json.dumps(asdict(self), indent=2) + "\n"
        write_whole({os.path.join(folder, OUTCOME_FILE): [text.encode()]}, overwrite=True)

    @classmethod
    def read(cls, folder: str) -> "Outcome":
        path = Path(folder, OUTCOME_FILE)
        with error_context(str(path)):
            try:
                stored = cls(**json.loads(path.read_bytes()))
                outputs = {k: v if v is None else float(v) for k, v in stored.outputs.items()}
                signs = {name: int(sign) for name, sign in stored.signs.items()}
                return cls(str(stored.status), str(stored.message), outputs, signs)
            except FileNotFoundError:
                return cls()
            except (ValueError, TypeError, AttributeError):
                raise InputError(
                    "it is damaged; remove it, and the sweep finishes that run again"
                ) from None
