"""The functions of the tracing namespace, with the signatures of the standard and of NumPy."""
