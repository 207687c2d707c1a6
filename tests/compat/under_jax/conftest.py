from support.jax_setup import device, on_the_cpu_unless_asked  # noqa: F401
