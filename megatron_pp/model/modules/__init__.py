"""The building blocks of a layer, and how a module describes itself to the rest of the package."""
