"""The scikit-learn estimators, and the search that fits their models."""
