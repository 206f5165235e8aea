"""Where memories are kept. The store is their only truth: what a process searches is a cache of it.

A space is one owner's part of a namespace. Every read and write of items names one.
"""

from reinlog.memory.shelf.sql import Shelf
from reinlog.memory.shelf.values import EMBEDDED, SHARED, Batch, Draft, Head, Recorded, Space, Stored

__all__ = ["EMBEDDED", "SHARED", "Batch", "Draft", "Head", "Recorded", "Shelf", "Space", "Stored"]
