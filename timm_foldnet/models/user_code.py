"""Running the files that a user names with --import, in a command and again in each of its worker processes."""

import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

from torch import nn

from timm_foldnet.models.parts import BadPart, name_of

imported: list[Path] = []


def import_file(path: Path) -> None:
    """As `import` would, so the file can import its neighbours, and its `__main__` part does not run.

    The modules' classes in it become known by name.
    """
    path = path.expanduser().resolve(strict=True)
    if path in imported:
        return
    sys.path.append(str(path.parent))
    is_taken = path.stem in sys.modules and getattr(sys.modules[path.stem], "__file__", None) != str(path)
    name = f"{path.stem}_{len(imported)}" if is_taken else path.stem
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module = module_from_spec(spec)
    loader.exec_module(module)
    imported.append(path)
    for value in vars(module).values():
        if isinstance(value, type) and issubclass(value, nn.Module):
            with suppress(BadPart):  # its name is taken, and it may well be no block
                name_of(value)
