"""The classes of pymongo.write_concern themselves."""

from pymongo.write_concern import *  # noqa: F403
