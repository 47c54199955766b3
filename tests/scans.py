"""Reads whole tables into values that can be compared with ==."""

import numpy as np


def scanned(source, name, /, **options):
    """Returns {id: row} from a client or a saved model, and fails if an id comes twice."""
    found = {}
    for ids, rows in source.scan(name, **options):
        count = len(found)
        found.update(zip(ids.tolist(), rows.tolist(), strict=True))
        assert len(found) == count + len(ids), "an id came twice"
    return found


def contents(source):
    """Every declaration, parameter and stored row, with the tables' state and averages."""
    found = {}
    for name, spec in source.parameters().items():
        found[name, "spec"] = spec
        if spec["kind"] == "parameter":
            found[name] = source.pull(name).tobytes()
            continue
        found[name] = {
            id_: b"".join(np.asarray(column[i]).tobytes() for column in (rows, *state.values()))
            for ids, rows, state in source.scan(name, state=True)
            for i, id_ in enumerate(ids.tolist())
        }
        if (spec["optimizer"] or {}).get("ema"):
            found[name, "ema"] = scanned(source, name, source="ema")
    return found


def stored_weights(source):
    """Every stored row and every parameter, as bytes. A model server has no more than these."""
    found = {}
    for name, spec in source.parameters().items():
        if spec["kind"] == "table":
            pairs = (zip(ids.tolist(), rows, strict=True) for ids, rows in source.scan(name))
            found[name] = sorted((id_, row.tobytes()) for own in pairs for id_, row in own)
        else:
            found[name] = source.pull(name).tobytes()
    return found
