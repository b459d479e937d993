"""Loaders, launchers and layers, in their forms for one device."""
