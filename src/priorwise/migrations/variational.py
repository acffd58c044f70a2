"""The pickles of 0.3.0's `Variational`, which hold the attributes of its private classes.

Its state dicts need no migration: today's have the same keys.
"""

from typing import Any

_GONE = (
    "blueprint.Blueprint",
    "draws.Draws",
    "independent.Independent",
    "joint.Joint",
    "slots.Slot",
    "stage.Stage",
    "usage.Usage",
)
PICKLED_CLASSES: dict[str, str | None] = {
    **{f"training.variational.{name}": None for name in _GONE},
    "training.variational.blueprint.stop_sharing": "training.variational.copy_on_load",
}


def upgrade_pickled_variational(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled `Variational`'s state, in the current version."""
    if "_blueprint" not in state:
        return state
    module = dict(state)
    children = dict(module.pop("_modules"))
    del module["_draws"], children["groups"]
    template, usage = module.pop("_blueprint"), children.pop("usage")
    return {
        "version": 1,
        "factor": module.pop("_factor"),
        "description": module.pop("_description"),
        "groups": [_group_state(vars(group)) for group in module.pop("_groups")],
        "signature": [usage.classes, usage.settled, usage.output_axes, usage.inputs],
        "template": {
            "empty": template._empty,
            "layers": template._layers,
            "is_checked": template._checked,
        },
        "children": children,
        "attributes": module,
    }


def _group_state(old: dict[str, Any]) -> dict[str, Any]:
    kept = ("site", "owners", "stream", "padding_rows", "row")
    variables = [
        {name: getattr(slot, name) for name in kept} | {"attached": slot.companions}
        for slot in old["slots"]
    ]
    state = {name: old[name] for name in ("family", "penalty", "columns", "learned")}
    state |= {"variables": variables, "bounded": old["_bounded"], "last_finite": old["_safe"]}
    state["table"] = old["_buffers"]["table"]
    if "_formulas" in old:
        closed, remainder = old["_formulas"]
        return state | {"closed": closed, "remainder": remainder, "features": old["_features"]}
    starts, moves = old["_modules"]["starts"], old["_modules"]["moves"]
    return state | {"starts": dict(vars(starts)["_buffers"]), "moves": dict(moves)}
