"""Every exception that reinlog raises on purpose."""


class ReinlogError(Exception):
    """The base class. The message is written for the person who has to fix the cause."""


class ConfigError(ReinlogError, ValueError):
    """A setting or an input is wrong. Nothing was spent."""


class SessionError(ReinlogError):
    """The session or call does not exist, or belongs to another user."""


class SessionBusyError(SessionError):
    """Another run owned the session for the whole wait. The prompt was not recorded."""


class StoreError(ReinlogError):
    """The store cannot be read or written. What it already holds is intact."""


class StaleOwnerError(StoreError):
    """Another run took the session over, so this one may no longer write to it."""


class VectorsError(StoreError):
    """Chroma or Qdrant cannot be used. The store itself is intact."""


class EmbeddingError(ReinlogError):
    """An embeddings endpoint failed, or the budget has no room for the call. What was added before it is kept."""


class ToolError(ReinlogError):
    """Raise this in a tool to give the model an error in your own words."""
