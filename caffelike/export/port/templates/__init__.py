"""The parts of a port that caffelike itself has no use for. They are never run from here."""
