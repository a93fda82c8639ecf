"""Render a chat template with Python's Jinja, set up as transformers sets it up.

Reads a JSON list of sets of variables from standard input, and prints a JSON list of the texts, with null
where the template refuses.
"""

import json
import sys
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment


def refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render(template: Template, variables: dict[str, Any]) -> str | None:
    try:
        return template.render(variables, add_generation_prompt=True, raise_exception=refuse)
    except TemplateError:
        return None


environment = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
environment.filters["tojson"] = tojson
template = environment.from_string(Path(sys.argv[1]).read_text("utf-8"))
print(json.dumps([render(template, variables) for variables in json.load(sys.stdin.buffer)]))
