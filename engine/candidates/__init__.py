"""A case's bases, their lineage and the reference models."""
