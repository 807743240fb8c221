"""Puts arguments and weights on the devices, and hands programs to XLA."""
