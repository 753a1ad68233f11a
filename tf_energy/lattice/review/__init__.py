"""Reading a fitted model for people: effects, pictures and the report."""
