"""The catalogue's tokenizers, and the texts that tell them apart."""
