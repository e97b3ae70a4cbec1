"""LevelDB's files, read and written without its library, which rewrites a folder on opening it."""
