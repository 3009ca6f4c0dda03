"""One file per command: parse, call, print. Anything heavier than Typer and Rich loads lazily."""
