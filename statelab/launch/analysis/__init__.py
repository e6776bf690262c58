"""Claims, seals and reports over result rows. Nothing here imports JAX."""
