"""The layout of a tag, the int64 that is kept with each row of a table. It is a stored format.

From the highest bits down, a tag holds the step of the row's last update; the checkpoint generation
of that update, which rises with every checkpoint and wraps; and the number of the row's updates,
which saturates.
"""

STEP_SHIFT, GENERATION_SHIFT = 27, 12
GENERATION_MASK, USES_MASK = (1 << 15) - 1, (1 << 12) - 1
