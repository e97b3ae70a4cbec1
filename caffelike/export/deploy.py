"""The deploy net as a message, under the name that the manual gives it."""

from caffelike.check.deploy import Deploy, derive_deploy

__all__ = ["Deploy", "derive_deploy"]
