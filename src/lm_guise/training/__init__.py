"""The one path under every trainer: recipe, data, model, TRL trainer, output folder."""
