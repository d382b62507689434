"""Running the files that a user names with --import, in a command and again in each of its worker processes."""

import sys
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

imported: list[Path] = []


def import_file(path: Path) -> None:
    """As `import` would, so the file can import its neighbours, and its `__main__` part does not run."""
    path = path.expanduser().resolve(strict=True)
    if path in imported:
        return
    sys.path.append(str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(imported)}"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module = module_from_spec(spec)
    loader.exec_module(module)
    imported.append(path)
