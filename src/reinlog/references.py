"""The Python object that "file.py:name" names."""

import sys
from hashlib import sha256
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from reinlog.errors import ConfigError
from reinlog.text import did_you_mean


def import_reference(entry: str, file: Path, name: str) -> Any:
    # Named by its path, since two agents may each have a tools.py.
    module_name = f"{file.stem}_{sha256(bytes(file)).hexdigest()[:8]}"
    if module_name not in sys.modules:
        spec = spec_from_file_location(module_name, file)
        if not file.is_file() or spec is None or spec.loader is None:
            raise ConfigError(f"{entry}: there is no file {file}.")
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # so that it can import its neighbours
        sys.modules[module_name] = module = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            del sys.modules[module_name]
            raise ConfigError(f"{entry}: importing it failed{_where(error, file)}: {error!r}") from error
    names = vars(sys.modules[module_name])
    if name not in names:
        raise ConfigError(f"{entry}: {file.name} defines no {name!r}.{did_you_mean(name, names)}")
    return names[name]


def _where(error: Exception, file: Path) -> str:
    from traceback import extract_tb

    lines = [frame.lineno for frame in extract_tb(error.__traceback__) if frame.filename == str(file)]
    return f" at line {lines[-1]}" if lines else ""
