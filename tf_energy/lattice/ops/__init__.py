"""Interpolation, projections and penalties: pure functions under the layers and premade models."""
