import support.jax_setup  # noqa: F401  Its settings must precede JAX's first use.
