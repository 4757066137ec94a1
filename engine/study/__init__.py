"""The low-resource study: how plausible and faithful each explainer is, on each kind of model."""
