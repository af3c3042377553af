"""Keeps the harness's skills importable."""

from __future__ import annotations

import importlib
import importlib.util
import shutil
import sys
import types
from pathlib import Path

FOLDER = Path("/run/coppice/skills")
# Each skill is also in this package, where no library of the same name can take its place.
PACKAGE = "coppice_skills"


def shadow_of(name: str) -> str | None:
    """What `import name` would give in place of a skill, if anything."""
    if not name.isidentifier():
        return None
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(name)
    places = [str(spec.origin), *(spec.submodule_search_locations or ())] if spec else ["built-in"] * bool(module)
    if spec and not spec.origin or any(place.startswith(f"{FOLDER}/") for place in places):
        return None
    return places[0] if places else None


def install(files: dict[str, str]) -> None:
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{FOLDER}/"):
            del sys.modules[name]
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, text in files.items():
        (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / name).write_bytes(text.encode())
    # Last, so that no skill takes the place of a library.
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    sys.path_importer_cache.pop(str(FOLDER), None)
    importlib.invalidate_caches()
    sys.modules[PACKAGE] = types.ModuleType(PACKAGE)
    sys.modules[PACKAGE].__path__ = [str(FOLDER)]
    for name in sorted({path.partition("/")[0] for path in files if path.endswith("/__init__.py")}):
        if shadow := shadow_of(name):
            print(f"[coppice] `import {name}` gives {shadow}. For the skill, use `from {PACKAGE} import {name}`.")
