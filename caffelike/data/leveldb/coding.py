"""What the reader and the writer share of LevelDB's format."""

import google_crc32c

LOG_BLOCK = 32768
# A fragment of a log: its checksum, length and kind.
LOG_HEADER = "<IHB"
WHOLE, FIRST, MIDDLE, LAST = 1, 2, 3, 4

TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
TABLE_FOOTER = 48
LEVELS = 7
COMPARATOR = b"leveldb.BytewiseComparator"

# The fields of an edit in the manifest.
COMPARATOR_NAME, LOG_NUMBER, NEXT_FILE, LAST_SEQUENCE = 1, 2, 3, 4
COMPACTION_POINT, DELETED_TABLE, NEW_TABLE, PREVIOUS_LOG = 5, 6, 7, 9

# A stored key ends in eight bytes: a sequence number, shifted left by a byte, and one of these.
DELETION, VALUE = 0, 1


def checksum(content: bytes) -> int:
    crc: int = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class Scanner:
    def __init__(self, content: bytes, position: int = 0) -> None:
        self.content, self.position = content, position

    def number(self) -> int:
        value = shift = 0
        while True:
            byte = self.content[self.position]
            self.position += 1
            value |= (byte & 127) << shift
            if byte < 128:
                return value
            shift += 7

    def take(self, length: int) -> bytes:
        self.position += length
        if self.position > len(self.content):
            raise IndexError
        return self.content[self.position - length : self.position]

    def string(self) -> bytes:
        return self.take(self.number())
