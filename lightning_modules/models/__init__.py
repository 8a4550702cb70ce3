"""Open a transformers model, and change it: its vocabulary, adapters, quantisation and kernels."""
