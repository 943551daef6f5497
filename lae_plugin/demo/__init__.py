"""`rrlae demo`."""
