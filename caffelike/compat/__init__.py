"""Which Python the code of a project needs, and installing the old ones."""
