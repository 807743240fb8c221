"""What users call: the runtime and its executables."""
