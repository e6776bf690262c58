"""Readers and writers of text, tables, TFDS datasets and plain files."""
