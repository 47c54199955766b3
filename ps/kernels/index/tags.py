"""The int64 that is kept with each row of a table. It is part of the stored format.

From the top: the step of the row's last update; its era, which rises with every checkpoint and
wraps; and the number of its updates, which saturates.
"""

STEP_SHIFT, GENERATION_SHIFT = 27, 12
GENERATION_MASK, USES_MASK = (1 << 15) - 1, (1 << 12) - 1
