"""Makes this folder win over any installed package of the same name."""
