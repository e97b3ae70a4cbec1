"""Caffe's files: the schema, its text and binary forms, and older spellings."""
