"""Shipped data: the weights and cards of the models, and the basis of the LAE template."""
