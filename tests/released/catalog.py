"""All recorded cases, of every release."""

from released import cases, release_0_2, stored

CASES = cases.CASES | release_0_2.CASES
STATES = stored.STATES | release_0_2.STATES
PICKLES = stored.PICKLES | release_0_2.PICKLES


def file_of(kind, name):
    """The file of a record in `states` or `pickles`."""
    suffix = {"states": ".pt", "pickles": ".pickle"}[kind]
    return stored.HERE / kind / (name.replace(" ", "_") + suffix)
