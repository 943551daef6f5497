"""Arrays in, one prediction per spectrum out."""
