"""Searching vectors in Chroma or Qdrant."""
