"""The LAE template and its least-squares fit."""
