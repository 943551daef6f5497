"""The forest's plots."""
