"""Print a pip constraint that pins each requirement in pyproject.toml to its lower bound."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
constraints = set()
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        name, _, version = requirement.partition(">=")
        if version:
            constraints.add(f"{name.partition('[')[0]}=={version}")  # pip refuses extras here
print(*sorted(constraints), sep="\n")
