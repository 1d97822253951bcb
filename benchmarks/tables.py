def markdown(rows):
    """Each row maps the columns' names to its cells."""
    head, *body = ["| " + " | ".join(map(str, cells)) + " |" for cells in (rows[0], *map(dict.values, rows))]
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])
