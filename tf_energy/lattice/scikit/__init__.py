"""scikit-learn estimators: from a table to a certified monotone model in one call."""
