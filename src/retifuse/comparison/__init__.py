"""The papers' experiments: variants of a recipe, trained and scored side by side."""
