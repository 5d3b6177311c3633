"""The limits of a space. Env workers in another Python import this module, so it imports nothing."""

INFINITY, INTEGER_INFINITY = 1e30, 2**31 - 3
"""Bounds from these on stand for no bound, as the largest value of a dtype often does."""
MAX_CHOICES = 65_536
"""The maximum number of values for one component of a discrete action."""
LIKE_A_MASK = r"(?i)mask|legal|avail|valid|allow|permit|feasible|possible"
"""Names that suggest an action mask, if the values fit one."""
NAMES_ACTIONS = r"(?i)^(legal|avail(able)?|valid|allowed)_?(actions?|moves?)(_?masks?)?$|action_?mask"
"""Names that say so, whatever the values."""
