"""The settings schema, the layers in which users write settings, and how they are resolved."""
