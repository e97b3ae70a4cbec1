"""Takes the place of `caffelike.data.lmdb` on a machine without that library.

Nearly all parity cases read an LMDB, and they are worth running on any GPU that is at hand.
"""

import pickle
from bisect import bisect_left
from contextlib import contextmanager
from pathlib import Path


class Pickled:
    def __init__(self, path):
        content = Path(path, "data.mdb").read_bytes()
        self.path, self.size, self.records = path, len(content), pickle.loads(content)

    def __len__(self):
        return len(self.records)

    def keys(self):
        return [key for key, _ in self.records]

    def read(self, start, count, rank=0, ranks=1):
        first = bisect_left(self.keys(), start) % len(self)
        end = first + count * ranks
        records = [self.records[index % len(self)] for index in range(first + rank, end, ranks)]
        return records, self.records[end % len(self)][0], end // len(self)


open_shared = Pickled


@contextmanager
def writing(folder):
    records = []
    yield records.extend
    Path(folder, "data.mdb").write_bytes(pickle.dumps(records))
