"""The paper's model, as a baseline."""
