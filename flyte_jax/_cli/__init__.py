"""The `flyte-jax` command, and what every command of the project shares."""
