"""What the columns of another program's table mean."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from caffelike.logs.sheets import Rows

# The usual headings, in lower case and with _ between words. The first that a table has counts.
_USUAL = {
    "iteration": "num_iters numiters global_step trainer_global_step iteration iterations iter "
    "iters step steps it itr batch_idx batch",
    "epoch": "epoch epochs",
    "seconds": "seconds elapsed elapsed_time runtime wall_time walltime timestamp time",
    "rate": "learning_rate learningrate lr rate lr_sgd lr_adam lr_adamw lr_0 lr_pg0",
    "loss": "solver_loss loss loss_step batch_loss total_loss loss_total running_loss avg_loss "
    "mean_loss loss_epoch",
    "net": "testnet net",
    "phase": "phase split mode stage set subset",
    "tag": "tag metric key name",
    "value": "value",
}
ROLES = {name: role for role, names in _USUAL.items() for name in names.split()}
# SSD's detection_eval is the name of an output.
_PHASE = re.compile(
    r"(?:^|_)(?:(?P<train>train|training)|(?:(?P<val>val|valid|validate|validation|dev)"
    r"|test|testing|(?<!detection_)eval|evaluation)(?P<net>\d{0,3}))(?:_|$)"
)
_JOINED_WORDS = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])|(?i:(?<=[a-z]{3})(?=loss|acc))")
# In the JSON of parse-log.
OUTPUTS = "outputs/"
_SECONDS = re.compile(r"\((?:s|secs?|seconds)\)")


class Meaning(NamedTuple):
    # train, val or test; empty if the heading does not say.
    phase: str
    net: int
    name: str


@lru_cache(maxsize=1024)
def meaning(heading: str) -> Meaning:
    if heading == "TestNet":  # parse-log's own.
        return Meaning("", 0, "net")
    text = _SECONDS.sub("", _JOINED_WORDS.sub("_", heading.removeprefix(OUTPUTS)).lower())
    name = "_".join(dict.fromkeys(re.findall(r"[^\W_]+", text)))
    if name == "train_net" or not (found := _PHASE.search(name)):
        return Meaning("", 0, name)
    phase = "train" if found["train"] else "val" if found["val"] else "test"
    return Meaning(phase, int(found["net"] or 0), _PHASE.sub("_", name).strip("_"))


def listed(rows: Rows) -> list[str]:
    return list(dict.fromkeys(heading for row in rows for heading in row))


def renamed(rows: Rows, columns: Mapping[str, str]) -> Rows:
    """Under the usual headings that the user gave, in place of any that meant the same."""
    present = listed(rows)
    given = {own: usual for usual, own in columns.items() if own in present}
    taken = set(map(meaning, given.values()))
    names = {heading: heading for heading in present if meaning(heading) not in taken} | given
    return [{names[key]: cell for key, cell in row.items() if key in names} for row in rows]


def by_role(rows: Rows, columns: Mapping[str, str]) -> dict[str, str]:
    """The user's choice comes first. Of two that mean the same, the emptier one is a summary."""
    filled = Counter(heading for row in rows for heading, cell in row.items() if cell is not None)

    def precedence(heading: str) -> tuple[int, ...]:
        phase, _, name = meaning(heading)
        place = list(ROLES).index(name)
        return heading not in columns, place, -filled[heading], not phase, len(heading)

    own = [heading for heading in listed(rows) if meaning(heading).phase in ("", "train")]
    own = [heading for heading in own if not heading.startswith(OUTPUTS)]
    roles: dict[str, str] = {}
    for heading in sorted((h for h in own if meaning(h).name in ROLES), key=precedence):
        roles.setdefault(ROLES[meaning(heading).name], heading)
    if len(losses := [heading for heading in own if "loss" in meaning(heading).name]) == 1:
        roles.setdefault("loss", losses[0])
    return roles
