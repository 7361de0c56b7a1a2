"""Cutting a script of SQL into its statements."""


def split_statements(sql: str) -> list[str]:
    from sqlparse.engine import FilterStack

    statements = FilterStack().run(sql.removeprefix("\ufeff"))  # type: ignore[no-untyped-call]
    # Drivers refuse a statement that is only a comment or a semicolon.
    return [str(each).strip() for each in statements if str(each.token_first(skip_cm=True) or ";") != ";"]
