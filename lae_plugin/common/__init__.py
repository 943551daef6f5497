"""Code shared by several packages. It imports only `constants` and the host, and never torch."""
