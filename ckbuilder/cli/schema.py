"""`ckbuilder schema`."""

import json

from ckbuilder.problem.entries import json_schema


def schema() -> None:
    """Print the JSON Schema of problem files."""
    print(json.dumps(json_schema(), indent=1))
