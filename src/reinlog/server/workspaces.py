"""Sessions' own folders. Stores can share the folder above them, so each notes which are its own."""

import os
import shutil
from hashlib import sha256
from pathlib import Path


class Workspaces:
    def __init__(self, root: Path, store: object) -> None:
        self.root = root
        self.nowhere = root / "none"  # until a session gives an agent its own
        self._own = root / ".stores" / sha256(os.fsencode(str(store))).hexdigest()[:16]

    def prepare(self) -> None:
        for folder in (self.nowhere, self._own):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (ignored := self.root / ".gitignore").exists():
            ignored.write_text("*\n")

    def of(self, session_id: str) -> Path:
        return self.root / session_id

    def make(self, session_id: str) -> Path:
        (self._own / session_id).touch()
        self.of(session_id).mkdir(mode=0o700, exist_ok=True)
        return self.of(session_id)

    def sessions(self) -> list[str]:
        return [name for name in os.listdir(self._own) if name.startswith("sesn_")]

    def remove(self, session_id: str) -> None:
        shutil.rmtree(self.of(session_id), ignore_errors=True)
        (self._own / session_id).unlink(missing_ok=True)
