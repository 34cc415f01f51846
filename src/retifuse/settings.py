"""The base of every validated record."""

from pydantic import BaseModel, ConfigDict, ValidationError


class Settings(BaseModel):
    """An immutable record. A misspelt key raises an error, so it cannot fall back to a default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def describe_invalid(error: ValidationError) -> str:
    """Return a line for each invalid setting, with its key, the rule and the given value."""
    lines = []
    for problem in error.errors():
        key = ".".join(str(part) for part in problem["loc"])
        rule = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            rule = "There is no such setting"
        given = "" if isinstance(problem["input"], dict) else f" (given: {problem['input']!r})"
        lines.append(f"  {key}: {rule}{given}" if key else f"  {rule}")
    return "\n".join(lines)
